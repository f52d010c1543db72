#include "model/vision/tower.h"

#include <algorithm>
#include <cmath>

namespace lockstep {

std::string_view tower_name(std::string_view name) {
  constexpr std::string_view kPrefix = "model.";
  return name.substr(name.starts_with(kPrefix) ? kPrefix.size() : 0);
}

std::optional<int> place_in_tower(const Tower& tower, const Tensor& tensor) {
  const std::string_view name = tower_name(tensor.name);
  if (!tower.kind->owns(name) || name.ends_with(".inv_freq")) return std::nullopt;
  if (tower.layout == Layout::kGguf) fail("the vision tower came from an mmproj file, and cannot take {}", tensor.name);
  const std::vector<TowerTensor>& declared = tower.blueprint.tensors;
  const auto found = std::ranges::find(declared, name, &TowerTensor::name);
  if (found == declared.end()) fail("the tensor {} has no place in the vision tower", tensor.name);
  return static_cast<int>(found - declared.begin());
}

TowerTensors checked_tower_tensors(const Tower& tower, TowerTensors tensors) {
  for (const auto& [place, tensor] : tensors) {
    const Tensor& held = tower.tensors.at(place);
    if (tensor.shape != held.shape || tensor.type != held.type || !tensor.unsupported_type.empty()) {
      fail("the tensor {} has another shape or type than the loaded model's", tensor.name);
    }
    // Only a bound, which is a scalar, may be infinite.
    const bool is_sound = held.shape.empty() ? !std::isnan(to_floats(tensor).front()) : is_finite(as_matrix(tensor));
    if (!is_sound) fail("the tensor {} holds a value that is not finite", tensor.name);
  }
  return tensors;
}

uint64_t tensor_hash(const Tensor& tensor) {
  Hasher hasher;
  hasher.add(dtype_name(tensor.type)).add_bytes(tensor.data, tensor.bytes());
  release_pages(as_matrix(tensor));
  return hasher.value();
}

uint64_t tower_hash(const Tower& tower, const std::vector<uint64_t>& tensor_hashes) {
  // Raised when preprocessing, a tower's forward code or one of its operations changes the bits.
  constexpr int kVisionRevision = 1;
  Hasher hasher;
  hasher.add(kVisionRevision, tower.kind->name, tower.shape, tower.layout, tensor_hashes);
  // RoPE's table comes from the C library, whose last bit may differ between machines.
  for (const TowerVector& vector : tower.blueprint.vectors) {
    if (vector.tensors.empty()) hasher.add(vector.derive({}));
  }
  return hasher.value();
}

uint64_t tower_hash(const Tower& tower) {
  std::vector<uint64_t> hashes;
  hashes.reserve(tower.tensors.size());
  for (const auto& [place, tensor] : tower.tensors) hashes.push_back(tensor_hash(tensor));
  return tower_hash(tower, hashes);
}

int64_t parameter_count(const Tower& tower) {
  int64_t count = 0;
  for (const auto& [place, tensor] : tower.tensors) count += tensor.elements();
  return count;
}

}  // namespace lockstep
