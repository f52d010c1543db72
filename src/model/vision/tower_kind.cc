#include "model/vision/tower_kind.h"

#include <algorithm>
#include <array>

namespace lockstep {

bool TowerKind::owns(std::string_view tensor) const {
  return std::ranges::any_of(prefixes, [&](std::string_view prefix) { return tensor.starts_with(prefix); });
}

void read_pixel_settings(const Field& processor, bool usually_normalizes, Preprocessing& preprocessing) {
  processor["do_resize"].expect("true");
  if (const Field filter = processor["resample"]) {
    // Pillow's numbers.
    constexpr std::array kFilters{Resampling::kLanczos, Resampling::kBilinear, Resampling::kBicubic};
    preprocessing.resampling = kFilters.at(filter.count(kFilters.size()) - 1);
  }
  const double whole =
      processor["do_rescale"].boolean_or(true) ? 1 / processor["rescale_factor"].positive(1 / 255.0) : 1;
  const bool normalizes = processor["do_normalize"].boolean_or(usually_normalizes);
  const auto read = [&](const char* key, double neutral, std::array<float, 3>& values) {
    const Field given = processor[key];
    if (!normalizes) return values.fill(static_cast<float>(neutral * whole));
    if (!given) return;
    const std::vector<Field> items = given.is_array() ? given.items() : std::vector(3, given);
    if (items.size() != 3) given.refuse("must have three numbers");
    for (int colour = 0; colour < 3; ++colour) {
      values[colour] = static_cast<float>((neutral > 0 ? items[colour].positive() : items[colour].real()) * whole);
    }
  };
  read("image_mean", 0, preprocessing.pixels.mean);
  read("image_std", 1, preprocessing.pixels.deviation);
}

int gguf_count(const GgufFile& file, std::string_view key, int limit, std::optional<int> fallback) {
  const std::string name = fmt::format("clip.vision.{}", key);
  const int64_t count = fallback && !file.metadata.contains(name) ? *fallback : file.metadata.get_integer(name);
  if (count < 1 || count > limit) fail("{} must be from 1 to {}, not {}", name, limit, count);
  return static_cast<int>(count);
}

int gguf_extent(const GgufFile& file, std::string_view tensor, size_t dimension) {
  const Tensor* found = file.tensors.find(tensor);
  if (found == nullptr || found->shape.size() <= dimension)
    fail("the tensor {} is missing or has another shape", tensor);
  return static_cast<int>(found->shape[dimension]);
}

}  // namespace lockstep
