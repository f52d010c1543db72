#include "model/files/draft_file.h"

#include <algorithm>
#include <string_view>

#include "base/error.h"
#include "formats/untrusted.h"
#include "model/family.h"
#include "model/files/tensor_reader.h"
#include "model/programs.h"

namespace lockstep {
namespace {

std::string architecture_of(const GgufFile& file) {
  return file.metadata.find_string("general.architecture").value_or("");
}

int count_of(const GgufFile& file, std::string_view key) {
  const auto count = file.metadata.find_integer(fmt::format("{}.{}", architecture_of(file), key));
  return static_cast<int>(std::clamp<int64_t>(count.value_or(0), 0, kMaxWidth));
}

int trunk_layers(const GgufFile& file) {
  return count_of(file, "block_count") - count_of(file, "nextn_predict_layers");
}

bool is_in_draft(const Tensor& tensor, int layers) { return number_after("blk.", tensor.name) == layers; }

}  // namespace

bool has_draft_head(const GgufFile& model) {
  return model.tensors.contains(in_gguf(kDraftJoin.name, trunk_layers(model)));
}

std::string draft_file_obstacle(const GgufFile& model, const GgufFile& draft) {
  if (architecture_of(draft) != architecture_of(model)) {
    return fmt::format("its architecture is {}, not {}", quote(architecture_of(draft)), quote(architecture_of(model)));
  }
  const int layers = trunk_layers(model);
  if (trunk_layers(draft) != layers || count_of(draft, "embedding_length") != count_of(model, "embedding_length")) {
    return "it is for a model of another size";
  }
  if (!has_draft_head(draft)) return "it holds no MTP head";
  for (const Tensor& tensor : draft.tensors.all()) {
    if (!is_in_draft(tensor, layers) || tensor.unsupported_type.empty()) continue;
    return fmt::format("the type {} is not supported", tensor.unsupported_type);
  }
  return "";
}

void join_draft_file(GgufFile& model, const GgufFile& draft, const std::string& draft_path) {
  if (const std::string obstacle = draft_file_obstacle(model, draft); !obstacle.empty()) fail("{}", obstacle);
  const int layers = trunk_layers(model);
  for (const Tensor& tensor : draft.tensors.all()) {
    if (is_in_draft(tensor, layers)) model.tensors.add(tensor, draft_path);
  }
  const std::string architecture = architecture_of(model);
  model.metadata.set_integer(architecture + ".block_count", layers + 1);
  model.metadata.set_integer(architecture + ".nextn_predict_layers", 1);
}

}  // namespace lockstep
