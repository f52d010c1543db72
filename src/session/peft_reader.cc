#include "session/peft_reader.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "base/files.h"
#include "base/host_limits.h"
#include "base/strings.h"
#include "base/units.h"
#include "formats/safetensors.h"
#include "model/files/tensor_reader.h"
#include "session/peft_config.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kConfigFile = "adapter_config.json";
constexpr std::string_view kWeightsFile = "adapter_model.safetensors";
constexpr std::string_view kWrapper = "base_model.model.";
constexpr std::string_view kSuffixA = ".lora_A.weight";
constexpr std::string_view kSuffixB = ".lora_B.weight";

// Images and sound, which no prompt holds, and an MTP head, which only drafts.
constexpr std::string_view kIgnoredModules =
    "visual vision_tower vision_model embed_vision audio_tower embed_audio mtp";

struct Refusal {
  std::string_view components;  // of a tensor's name
  std::string_view what;
};
constexpr std::array kRefusals = std::to_array<Refusal>({
    {"lora_magnitude_vector", "belongs to DoRA"},
    {"bias", "is a trained bias"},
    {"lm_head score", "changes the head"},
    {"embed_tokens", "changes the embeddings"},
    {"experts shared_expert shared_experts shared_expert_gate", "changes the experts"},
    {"gate router", "changes the experts' router"},
});

bool has_component(std::string_view name, std::string_view components) {
  return std::ranges::any_of(split(name, '.'), [&](std::string_view part) { return is_listed(part, components); });
}

// As a text-only checkpoint has it. A multimodal model nests the text model, and transformers KDA's decay.
std::string checkpoint_name(std::string_view in_memory) {
  std::string module = replace_all(in_memory, ".forget_gate.", ".");
  for (const std::string_view nest : {"model.language_model.", "language_model.model."}) {
    if (module.starts_with(nest)) return "model." + module.substr(nest.size());
  }
  // An embedding model is saved without a head, and so without this.
  return module.starts_with("layers.") ? "model." + module : module;
}

// Takes the rows and columns that the orders list. An empty order keeps them as they are.
std::vector<float> reordered(std::vector<float> values, int cols, const std::vector<int>& row_order,
                             const std::vector<int>& column_order) {
  if (row_order.empty() && column_order.empty()) return values;
  std::vector<float> moved(values.size());
  for (size_t row = 0; row < values.size() / cols; ++row) {
    const float* from = &values[(row_order.empty() ? row : row_order[row]) * cols];
    for (int col = 0; col < cols; ++col) moved[row * cols + col] = from[column_order.empty() ? col : column_order[col]];
  }
  return moved;
}

void require_files(const fs::path& folder) {
  std::error_code error;
  if (!fs::exists(folder, error)) fail("{} does not exist", folder.string());
  if (!fs::is_directory(folder, error)) {
    fail("{} is not a folder; an adapter is a folder with {} and {}", folder.string(), kConfigFile, kWeightsFile);
  }
  if (!fs::exists(folder / kWeightsFile, error) && fs::exists(folder / "adapter_model.bin", error)) {
    fail("{} holds adapter_model.bin, which is a pickle; save the adapter as safetensors", folder.string());
  }
  for (const std::string_view name : {kConfigFile, kWeightsFile}) {
    if (!fs::is_regular_file(folder / name, error)) fail("{} has no file {}", folder.string(), name);
  }
  // The file's bytes, and their values in FP32.
  const auto needed = 3 * static_cast<int64_t>(fs::file_size(folder / kWeightsFile, error));
  if (needed > available_host_bytes()) {
    fail("reading {} takes up to {} of host memory, which is not free", folder.string(), format_bytes(needed));
  }
}

class PeftReader {
 public:
  // The file is copied and not mapped, since a trainer may write it again at any time.
  PeftReader(const fs::path& folder, std::span<const AdapterTarget> targets)
      : config_(folder / kConfigFile), file_(folder / kWeightsFile), bytes_(read_file(file_)) {
    refuse_lfs_pointer(file_, bytes_);
    parse_safetensors({reinterpret_cast<const uint8_t*>(bytes_.data()), bytes_.size()}, file_, tensors_);
    for (const AdapterTarget& target : targets) {
      for (const std::string& module : target.modules) targets_[module] = &target;
    }
  }

  Adapter read() {
    std::map<TensorKey, Adapter::Update> updates;
    for (const Tensor& tensor : tensors_.all()) {
      const std::string_view name = tensor.name;
      if (has_component(name, kIgnoredModules)) continue;
      if (!name.ends_with(kSuffixA) && !name.ends_with(kSuffixB)) refuse(name, "is not a LoRA matrix");
      const std::string stem(name.substr(0, name.size() - kSuffixA.size()));
      const std::string module = stem.substr(stem.starts_with(kWrapper) ? kWrapper.size() : 0);
      const auto found = targets_.find(checkpoint_name(module));
      if (found == targets_.end()) refuse(name, "names no matrix of this model that can take an adapter");
      const AdapterTarget& target = *found->second;
      if (!target.is_adaptable) refuse(name, "changes a matrix that cannot take an adapter");
      if (name.ends_with(kSuffixB) && tensors_.contains(stem + std::string(kSuffixA))) continue;
      if (!updates.emplace(target.key, read_update(stem, module, target)).second) {
        refuse(name, "is the second update to its matrix");
      }
    }
    if (updates.empty()) fail("{} holds no LoRA matrix for the text model", file_);
    return Adapter(std::move(updates));
  }

 private:
  [[noreturn]] void refuse(std::string_view name, std::string_view problem) const {
    for (const auto& [components, what] : kRefusals) {
      if (!has_component(name, components)) continue;
      fail("{}: the tensor {} {}; adapters apply only to attention, delta-rule and MLP matrices", file_, name, what);
    }
    fail("{}: the tensor {} {}", file_, name, problem);
  }

  std::vector<float> read_values(const std::string& name, int rows, int cols) {
    const Tensor& tensor = reader_.take(name);
    if (tensor.type != DType::kF32 && tensor.type != DType::kF16 && tensor.type != DType::kBF16) {
      fail("{}: the tensor {} is {}, but must be F32, F16 or BF16", file_, name, dtype_name(tensor.type));
    }
    if (tensor.shape != std::vector<int64_t>{rows, cols}) {
      fail("{}: the tensor {} has the shape [{}], but the model and {} call for [{}, {}]", file_, name,
           fmt::join(tensor.shape, ", "), kConfigFile, rows, cols);
    }
    return reader_.take_vector(name, rows, cols);
  }

  Adapter::Update read_update(const std::string& stem, const std::string& module, const AdapterTarget& target) {
    const int rank = config_.rank(module);
    return {
        rank, config_.scale(module),
        reordered(read_values(stem + std::string(kSuffixA), rank, target.cols), target.cols, {}, target.column_order),
        reordered(read_values(stem + std::string(kSuffixB), target.rows, rank), rank, target.row_order, {})};
  }

  PeftConfig config_;
  std::string file_;
  std::string bytes_;
  TensorTable tensors_;
  TensorReader reader_{tensors_, file_};
  std::map<std::string, const AdapterTarget*> targets_;
};

}  // namespace

Adapter read_peft_folder(const fs::path& folder, std::span<const AdapterTarget> targets) {
  require_files(folder);
  return PeftReader(folder, targets).read();
}

}  // namespace lockstep
