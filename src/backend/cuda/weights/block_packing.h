// Which packing holds each block format, and what its weights are there. Both follow from the format's traits.
#pragma once

#include <cmath>
#include <optional>

#include "backend/cuda/weights/packing.h"
#include "formats/traits.h"

namespace lockstep::cuda {

template <BlockFormat Block>
constexpr bool has_levels(const auto& level_of) {
  for (int code = 0; code < 1 << Block::kBits; ++code) {
    if (Block::level(code) != level_of(code)) return false;
  }
  return true;
}

// Evenly spaced codes go in the middle of a packing's centred ones, which keeps the BF16 rounding of scale and offset
// small beside the weights.
template <BlockFormat Block>
struct Centring {
  static constexpr int kFirst = Block::level(0), kStep = Block::level(1) - kFirst;
  static constexpr int shift(int bits) { return (1 << (bits - 1)) - (1 << (Block::kBits - 1)); }
  static constexpr float level_at_centre(const PackingLayout& layout) {
    return kFirst + kStep * (layout.centre - static_cast<float>(shift(layout.bits)));
  }
};

// Whether the packing keeps every level exactly, and rounds only scales and offsets.
template <BlockFormat Block>
constexpr bool holds(const PackingLayout& layout) {
  using Codes = Centring<Block>;
  if (layout.group == 0 || Block::kGroup % layout.group != 0 || Block::kBits > layout.bits) return false;
  if (Block::kHasOffset && !layout.has_offset) return false;
  switch (layout.codes) {
    case CodeKind::kE2m1:
      return Block::kScales == ScaleKind::kE4m3 && has_levels<Block>(Nvfp4::level);
    case CodeKind::kCentred:
      return has_levels<Block>([](int code) { return Codes::kFirst + Codes::kStep * code; }) &&
             (layout.has_offset || Codes::level_at_centre(layout) == 0);
    case CodeKind::kSigned:
      return true;
    case CodeKind::kCodebook:
      return has_levels<Block>(iq4_level);
    case CodeKind::kFloat:
      break;
  }
  return false;
}

template <BlockFormat Block>
constexpr std::optional<PackingLayout> smallest_layout() {
  std::optional<PackingLayout> best;
  for (const PackingLayout& layout : kPackingLayouts) {
    if (holds<Block>(layout) && (!best || layout.tile_bytes() < best->tile_bytes())) best = layout;
  }
  return best;
}

// A zero or negative scale has no byte of its own, so the code takes it over.
LOCKSTEP_HOST_DEVICE inline Element nvfp4_element(uint32_t code, float scale) {
  if (scale == 0) return {0, 1, 0};
  return {scale < 0 ? code ^ 8 : code, fabsf(scale), 0};
}

template <BlockFormat Block>
struct BlockPacking {
  static_assert(smallest_layout<Block>().has_value(), "no packing holds this format: add one to kPackingLayouts");
  using Tile = PackingTraits<smallest_layout<Block>()->packing>;
  static constexpr int kShift = Centring<Block>::shift(Tile::kBits);
  static constexpr float kStep = Centring<Block>::kStep, kCentreLevel = Centring<Block>::level_at_centre(Tile::kLayout);

  // Weight `index` of a run of blocks.
  LOCKSTEP_HOST_DEVICE static Element element(const uint8_t* blocks, int64_t index) {
    const uint8_t* block = blocks + index / Block::kValues * Block::kBytes;
    const int i = static_cast<int>(index % Block::kValues);
    const uint32_t code = Block::code(block, i);
    const float scale = group_scale<Block>(block, i / Block::kGroup);
    if constexpr (Tile::kCodes == CodeKind::kE2m1) {
      return nvfp4_element(code, 2 * scale);
    } else if constexpr (Tile::kCodes == CodeKind::kCentred) {
      return {code + kShift, scale * kStep, scale * kCentreLevel + group_offset<Block>(block, i / Block::kGroup)};
    } else if constexpr (Tile::kCodes == CodeKind::kSigned) {
      return {static_cast<uint8_t>(Block::level(code)), scale, 0};
    } else {
      static_assert(Tile::kCodes == CodeKind::kCodebook);
      return {code, scale, 0};
    }
  }
};

}  // namespace lockstep::cuda
