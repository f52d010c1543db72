// A model's vision tower as its files hold it. It stands beside the decoder, whose description does not mention it.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "formats/tensor.h"
#include "model/model.h"
#include "model/vision/tower_kind.h"

namespace lockstep {

// A tower's working memory and time grow with an image's tokens. This is 4 megapixels for Qwen, whose own limit is 16.
inline constexpr int kUsualImageTokens = 4096;
inline constexpr int kMaxImageTokens = 16384;
inline constexpr int kMaxTowerWidth = 1 << 15;

// Some of a tower's tensors, by their places in its blueprint.
using TowerTensors = std::map<int, Tensor>;

struct Tower {
  const TowerKind* kind = nullptr;
  TowerOptions options;
  TowerShape shape;
  Layout layout = Layout::kSafetensors;
  TowerBlueprint blueprint;
  TowerTensors tensors;                // all of them
  std::shared_ptr<const void> memory;  // that they point into
};

// Sets `model.tower`, or else `model.tower_obstacle`: a tower that cannot be read does not keep a model from serving
// text. Only a file that `options.mmproj` names must be usable, and is an Error otherwise. `config_path` is a twin's.
void add_tower(Model& model, const TowerOptions& options, const std::string& config_path = {});

bool is_supported_mmproj(const GgufMetadata& header);

// A tensor's name without any "model." in front.
std::string_view tower_name(std::string_view name);

// For updates. The place of a tensor that has its name from a folder, or nothing if it is not the tower's.
std::optional<int> place_in_tower(const Tower& tower, const Tensor& tensor);
// Fails unless they have the tower's shapes and types, and are all numbers.
TowerTensors checked_tower_tensors(const Tower& tower, TowerTensors tensors);

uint64_t tensor_hash(const Tensor& tensor);
// Of its settings and tables, and of the tensor_hash() of each tensor.
uint64_t tower_hash(const Tower& tower, const std::vector<uint64_t>& tensor_hashes);
// Reads all of its tensors.
uint64_t tower_hash(const Tower& tower);
int64_t parameter_count(const Tower& tower);

}  // namespace lockstep
