// Which packing holds each block format, and what its weights are there. Both follow from the format's traits.
#pragma once

#include <cmath>
#include <optional>
#include <type_traits>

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

template <DType kType>
constexpr DType type_of(Traits<kType> /*format*/) {
  return kType;
}

// Whether the packing keeps every level exactly, and rounds only scales and offsets.
template <BlockFormat Block>
constexpr bool holds(const PackingLayout& layout) {
  using Codes = Centring<Block>;
  if (layout.codes == CodeKind::kOwn) return layout.own_type == type_of(Block{});
  if (layout.group == 0 || Block::kGroup % layout.group != 0 || Block::kBits > layout.bits) return false;
  if (Block::kHasOffset && !layout.has_offset) return false;
  switch (layout.codes) {
    case CodeKind::kE2m1:
      return Block::kScales == (layout.packing == Packing::kMxfp4 ? ScaleKind::kE8m0 : ScaleKind::kE4m3) &&
             has_levels<Block>(e2m1_level);
    case CodeKind::kCentred:
      return has_levels<Block>([](int code) { return Codes::kFirst + Codes::kStep * code; }) &&
             (layout.has_offset || Codes::level_at_centre(layout) == 0);
    case CodeKind::kSigned:
      return true;
    case CodeKind::kCodebook:
      return has_levels<Block>(iq4_level);
    case CodeKind::kFloat:
    case CodeKind::kOwn:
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

// Int8 with zero points is too rare for a packing of its own, which every GEMM kernel would be built for.
template <class Format>
concept PackedBlockFormat = BlockFormat<Format> && !std::is_same_v<Format, Traits<DType::kInt8Asym>>;

template <BlockFormat Block>
LOCKSTEP_HOST_DEVICE Element own_element(const uint8_t* block, int i) {
  Element element{.scale = f16_to_float(scale_word<Block>(block)),
                  .scale_code = static_cast<int8_t>(Block::scale_code(block, i / Block::kGroup))};
  if constexpr (GridFormat<Block>) {
    element.code = Block::sign(block, i);
    element.entry = Block::entry(block, i / Block::kRun);
  } else {
    element.code = Block::code(block, i);
  }
  if constexpr (Block::kHasOffset) {
    element.offset = load_f16(block + Block::kScaleAt + 2);
    element.minimum_code = Block::minimum_code(block, i / Block::kGroup);
  }
  return element;
}

template <PackedBlockFormat Block>
struct BlockPacking {
  static_assert(smallest_layout<Block>().has_value(), "no packing holds this format: add one to kPackingLayouts");
  using Tile = PackingTraits<smallest_layout<Block>()->packing>;

  // Weight `index` of a run of blocks.
  LOCKSTEP_HOST_DEVICE static Element element(const uint8_t* blocks, int64_t index) {
    const uint8_t* block = blocks + index / Block::kValues * Block::kBytes;
    const int i = static_cast<int>(index % Block::kValues);
    if constexpr (Tile::kCodes == CodeKind::kOwn) {
      return own_element<Block>(block, i);
    } else {
      return shared_element(Block::code(block, i), group_scale<Block>(block, i / Block::kGroup),
                            group_offset<Block>(block, i / Block::kGroup));
    }
  }

 private:
  static constexpr bool kIsCentred = Tile::kCodes == CodeKind::kCentred;
  static constexpr int kShift = kIsCentred ? Centring<Block>::shift(Tile::kBits) : 0;
  static constexpr float kStep = Centring<Block>::kStep;
  static constexpr float kCentreLevel = kIsCentred ? Centring<Block>::level_at_centre(Tile::kLayout) : 0;

  LOCKSTEP_HOST_DEVICE static Element shared_element(uint32_t code, float scale, float offset) {
    if constexpr (Tile::kCodes == CodeKind::kE2m1) {
      return nvfp4_element(code, 2 * scale);
    } else if constexpr (kIsCentred) {
      return {code + kShift, scale * kStep, scale * kCentreLevel + offset};
    } else if constexpr (Tile::kCodes == CodeKind::kSigned) {
      return {static_cast<uint8_t>(Block::level(code)), scale, 0};
    } else {
      static_assert(Tile::kCodes == CodeKind::kCodebook);
      return {code, scale, 0};
    }
  }
};

}  // namespace lockstep::cuda
