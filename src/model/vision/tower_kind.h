#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/field.h"
#include "formats/gguf.h"
#include "model/vision/tower_builder.h"

namespace lockstep {

// What an image of one size becomes in a prompt.
struct ImageLayout {
  struct Picture {
    std::string before;  // text, with control tokens
    ImageSize size;
    std::optional<ImageSize> corner;  // of a tile; without one, the whole image is resized to `size`
  };

  std::vector<ImageSize> resizes;  // which the image goes through first
  std::vector<Picture> pictures;
  std::string after;
};

// The decoder that a tower is for.
struct Decoder {
  const Field& config;       // its text_config; for a GGUF file, the header under those keys
  const GgufMetadata* gguf;  // null for a folder
  int rotary_pairs;
};

// All that sets one kind of vision tower apart.
struct TowerKind {
  std::string_view name;
  std::span<const std::string_view> model_types;  // in config.json
  std::span<const std::string_view> prefixes;     // of its tensors in a folder, less any "model."
  std::string_view projector;                     // an mmproj file's type
  std::string_view placeholder;

  // Both fill in what is the kind's own, with the defaults of its releases. `processor` is absent for a twin.
  void (*read_config)(const Field& config, const Field& processor, TowerShape& shape);
  void (*read_gguf)(const GgufFile& file, TowerShape& shape);
  ImageTokenRules (*rules)(const Decoder& decoder, const TowerShape& shape);
  // Applies --max-image-tokens, which is 0 if it was not given.
  void (*limit_tokens)(int most, TowerShape& shape);
  void (*build)(TowerBuilder& builder);
  // Throws UsageError.
  ImageLayout (*lay_out)(const TowerShape& shape, ImageSize image);

  // Whether a folder's tensor, named without any "model.", is the tower's.
  bool owns(std::string_view tensor) const;
};

extern const TowerKind kQwenTower;
extern const TowerKind kGemma4Tower;
extern const TowerKind kSiglipTower;

inline constexpr int kMaxPatchSize = 64;
inline constexpr int kMaxPatchGroup = 8;

// The image processor's filter, mean and deviation, over the defaults that `preprocessing` holds.
void read_pixel_settings(const Field& processor, bool usually_normalizes, Preprocessing& preprocessing);
// From 1 to `limit`. The key follows "clip.vision.".
int gguf_count(const GgufFile& file, std::string_view key, int limit, std::optional<int> fallback = {});
// Fails if the tensor is missing or has too few dimensions. Counts from the outermost.
int gguf_extent(const GgufFile& file, std::string_view tensor, size_t dimension);

}  // namespace lockstep
