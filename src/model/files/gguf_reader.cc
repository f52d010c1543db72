#include <algorithm>
#include <filesystem>
#include <optional>

#include "base/log.h"
#include "formats/gguf.h"
#include "model/family.h"
#include "model/files/draft_file.h"
#include "model/files/generation_settings.h"
#include "model/files/gguf.h"
#include "model/files/gguf_keys.h"
#include "model/files/pooling_settings.h"
#include "model/files/tensor_reader.h"
#include "model/programs.h"

namespace lockstep {
namespace {

// Where a tensor lies within a stored one, which may stack it with others.
struct Slice {
  std::string name;
  int first_row = 0;
  int rows = 0;  // of the stored tensor, for each expert
};

class GgufSource final : public WeightSource {
 public:
  explicit GgufSource(const std::string& path) : file_(open_gguf(path)), reader_(file_.tensors, path) {}

  const GgufMetadata& metadata() const { return file_.metadata; }

  // Before any tensor is taken.
  void add_draft_file(const std::string& path) {
    if (has_draft_head(file_)) return;
    draft_file_ = open_gguf(path);
    join_draft_file(file_, draft_file_, path);
  }

  std::optional<int> vocabulary() {
    if (!reader_.has(kEmbedding.name)) return std::nullopt;
    const Tensor& embedding = reader_.take(std::string(kEmbedding.name));
    if (embedding.shape.size() != 2) reader_.refuse_shape(embedding, "a matrix");
    return static_cast<int>(embedding.shape[0]);
  }

  // The header leaves the optional parts unsaid: the tensors tell.
  void complete(ModelDescription& description) {
    const auto in_draft = [&](const TensorKind& kind) {
      return reader_.has(in_gguf(kind.name, description.draft_index()));
    };
    description.tied_embeddings = !reader_.has(kHead.name);
    if (!in_draft(kDraftJoin)) description.drop_draft();
    if (description.draft) {
      description.draft->has_embedding = in_draft(kDraftEmbedding);
      description.draft->has_head = in_draft(kDraftHead);
    }
    for (Sublayer& sublayer : description.sublayers) {
      sublayer.branch.fit_to_gguf(reader_, sublayer.layer);
      sublayer.residual.fit_to_gguf(reader_, sublayer.layer);
    }
  }

  MatrixView matrix(const TensorSpec& spec, int expert) override {
    const Slice slice = slice_of(spec);
    const int stacked = spec.copies() * spec.groups;
    const std::vector<int64_t> shape = {stacked, slice.rows / spec.groups, spec.cols};
    const Tensor& tensor = reader_.take(slice.name, {shape.begin() + (stacked == 1 ? 1 : 0), shape.end()});
    MatrixView view = as_matrix(tensor);
    if (view.cols != spec.cols) reader_.refuse_shape(tensor, fmt::format("rows of {}", spec.cols));
    view = slice_rows(view, expert * slice.rows + slice.first_row, spec.rows);

    const std::string scale_name = slice.name.substr(0, slice.name.rfind('.')) + ".scale";
    // A router is never quantised, and that name may be another tensor's.
    if (spec.use != Use::kRouter && reader_.has(scale_name)) {
      const bool one_for_all = reader_.take(scale_name).elements() == 1;
      view.tensor_scale = reader_.take_vector(scale_name, one_for_all ? 1 : spec.copies())[one_for_all ? 0 : expert];
    }
    return view;
  }

  std::vector<float> vector(const TensorSpec& spec) override {
    const Slice slice = slice_of(spec);
    const std::vector<float> stored = reader_.take_vector(slice.name, slice.rows, spec.cols);
    const auto first = stored.begin() + slice.first_row;
    return {first, first + spec.values()};
  }

  void refuse_leftovers(const Model& model, int draft_blocks) {
    const ModelDescription& description = model.description;
    for (const TensorSpec& spare : make_blueprint(description, false).spare_tensors) {
      reader_.pass_over(in_gguf(spare.gguf, spare.layer));
    }
    const auto matters = [&](std::string_view name) {
      if (!model.pooling.generates() && name == kHead.name) return false;
      const int past_trunk = number_after("blk.", name) - description.draft_index();
      return !name.ends_with(".input_scale") && !(past_trunk >= 0 && past_trunk < draft_blocks);
    };
    reader_.refuse_leftovers(matters, description.family->name);
  }

 private:
  Slice slice_of(const TensorSpec& spec) const {
    Slice own{in_gguf(spec.gguf, spec.layer), 0, spec.rows};
    const GgufStack& stack = spec.gguf_stack;
    if (reader_.has(own.name) || stack.name.empty()) return own;
    Slice stacked{in_gguf(stack.name, spec.layer), stack.first_row, stack.rows};
    return reader_.has(stacked.name) ? stacked : own;
  }

  GgufFile draft_file_;
  GgufFile file_;
  TensorReader reader_;
};

// Without ".gguf" and a split file's "-00001-of-00003".
std::string file_name(const std::string& path) {
  std::string name = std::filesystem::path(path).stem();
  const size_t of = name.rfind("-of-");
  if (of != std::string::npos && of > 6 && name.size() == of + 9 && name[of - 6] == '-') name.erase(of - 6);
  return name;
}

}  // namespace

Model describe_gguf(const GgufMetadata& metadata, int vocabulary, const std::string& path) {
  const std::string architecture = metadata.find_string("general.architecture").value_or("");
  const Family& family = gguf_family(architecture, path);
  GgufKeyReader header(metadata, architecture, path);
  Json& config = header.config = {{"model_type", family.model_type}, {"vocab_size", vocabulary}};
  header.pass_integer("embedding_length", "hidden_size", true);
  header.pass_integer("context_length", "max_position_embeddings", true);
  header.pass_integer("attention.head_count", "num_attention_heads", true);
  header.pass_integer("nextn_predict_layers", "mtp_num_hidden_layers");
  const auto bounded = [](int64_t count) { return std::clamp<int64_t>(count, 0, INT32_MAX); };
  config["num_hidden_layers"] = bounded(metadata.get_integer(header.use("block_count"))) -
                                bounded(config.value("mtp_num_hidden_layers", int64_t{0}));
  config["rms_norm_eps"] = metadata.get_real(header.use("attention.layer_norm_rms_epsilon"));
  family.read_gguf(header);
  header.use("feed_forward_length");  // A family may take the width from other keys, or for each layer.
  if (!config.contains("intermediate_size")) header.pass_integer("feed_forward_length", "intermediate_size");

  Model model{.path = path, .config = std::make_shared<Field>(std::move(config), path)};
  model.description = describe_model(*model.config);
  model.description.layout = Layout::kGguf;
  read_gguf_pooling(header, model);
  header.refuse_unused_keys();
  read_gguf_generation_settings(metadata, model);
  return model;
}

static Model open_gguf_files(const std::string& path, const std::string& draft_path) {
  const auto source = std::make_shared<GgufSource>(path);
  if (!draft_path.empty()) source->add_draft_file(draft_path);
  // A file of another kind, such as an adapter, has no embedding; its header says better what it is.
  Model model = describe_gguf(source->metadata(), source->vocabulary().value_or(kMaxVocabulary), path);
  model.name = file_name(path);
  source->complete(model.description);
  if (!model.pooling.generates()) drop_lm_head(model.pooling.head, model);
  model.weights = std::make_shared<ModelWeights>(tensor_specs(model.description, Layout::kGguf), *source);
  source->refuse_leftovers(model, (*model.config)["mtp_num_hidden_layers"].integer_or(0));
  model.source = source;
  model.format = describe_format("GGUF", *model.weights);
  return model;
}

Model open_gguf_model(const std::string& path, const std::string& draft_path) {
  try {
    return open_gguf_files(path, draft_path);
  } catch (const Error& error) {
    if (draft_path.empty()) throw;
    Model model = open_gguf_files(path, "");
    log_warning("going on without the MTP head in {}: {}", draft_path, error.what());
    return model;
  }
}

}  // namespace lockstep
