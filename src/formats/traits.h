#pragma once

// A weight format is one specialisation of Traits, shared by host and device. Every table of formats, and each back
// end's packed layout, is derived from it. See docs/internals/adding-a-format.md.
//
// All formats have kName, kEncoding, kGguf and kSafetensorsName, and hold kValues values in kBytes at any alignment.
// A block format splits its values into groups of kGroup, and each value into
//
//   value i = group_scale(block, i / kGroup) * level(code(block, i)) + group_offset(block, i / kGroup)
//
//   code(block, i)          an unsigned integer of kBits
//   level(code)             fits a signed byte
//   kScales, kHasOffset     how the scales are stored, and whether there are offsets
//   kScaleAt                where the block's F16 or F32 scale lies; the F16 of the offsets follows it
//   scale_word(block)       in its place, for an F16 that lies in pieces
//   kScaleUnit              a power of two by which scales are multiplied, so that levels are integers
//   scale_code(block, g)    the integer of a two-level scale, or the byte of an E4M3 or E8M0 one
//   minimum_code(block, g)  the integer of a two-level offset, which is subtracted
//   zero_level(block)       with an F32 scale, the level that stands for zero
//   kRandomRms              the RMS of the values of random bytes, when the F16 scale is 1
//   kRandomCentre           the F16 of the offsets that then gives those values a mean of zero
//   quantize(values, block) optional; `block` starts as zeros

#include <cstdint>

#include "base/host_device.h"
#include "formats/blocks_codebook.h"
#include "formats/blocks_grid.h"
#include "formats/blocks_integer.h"
#include "formats/blocks_k.h"
#include "formats/blocks_linear.h"
#include "formats/dtype.h"
#include "formats/plain_types.h"

namespace lockstep {

template <class Format>
concept FloatFormat = Format::kEncoding == Encoding::kFloat;

template <class Format>
concept BlockFormat = Format::kEncoding == Encoding::kBlocks;

template <class Format>
concept GridFormat = BlockFormat<Format> && requires {
  Format::kRun;
};

template <class Format>
concept BytesFormat = Format::kEncoding == Encoding::kBytes;

template <class Format>
concept HasQuantizer = requires {
  &Format::quantize;
}
|| requires { &Format::narrow; };

// Calls `visit` with an instance of the type's traits. A visitor that lacks a case for some format does not compile.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <int kIndex = 0, class Visitor>
LOCKSTEP_HOST_DEVICE auto visit_format(DType type, const Visitor& visit) {
  constexpr auto kType = static_cast<DType>(kIndex);
  if constexpr (kIndex + 1 < static_cast<int>(DType::kCount)) {
    if (type != kType) return visit_format<kIndex + 1>(type, visit);
  }
  return visit(Traits<kType>{});
}

// The F16 scale of a block that has one.
template <BlockFormat Block>
LOCKSTEP_HOST_DEVICE inline uint16_t scale_word(const uint8_t* block) {
  if constexpr (requires { Block::kScaleAt; }) {
    return load_unaligned<uint16_t>(block + Block::kScaleAt);
  } else {
    return Block::scale_word(block);
  }
}

template <BlockFormat Block>
LOCKSTEP_HOST_DEVICE inline float group_scale(const uint8_t* block, int group) {
  if constexpr (Block::kScales == ScaleKind::kF16) {
    return load_f16(block + Block::kScaleAt);
  } else if constexpr (Block::kScales == ScaleKind::kF32) {
    return load_unaligned<float>(block + Block::kScaleAt);
  } else if constexpr (Block::kScales == ScaleKind::kTwoLevel) {
    return f16_to_float(scale_word<Block>(block)) * static_cast<float>(Block::scale_code(block, group)) *
           Block::kScaleUnit;
  } else if constexpr (Block::kScales == ScaleKind::kE8m0) {
    static_assert(Block::kScaleUnit == 0.5F);
    return half_of_e8m0(Block::scale_code(block, group));
  } else {
    static_assert(Block::kScales == ScaleKind::kE4m3);
    return Block::kScaleUnit * e4m3_to_float(Block::scale_code(block, group));
  }
}

template <BlockFormat Block>
LOCKSTEP_HOST_DEVICE inline float group_offset(const uint8_t* block, int group) {
  if constexpr (!Block::kHasOffset) {
    return 0;
  } else if constexpr (Block::kScales == ScaleKind::kF16) {
    return load_f16(block + Block::kScaleAt + 2);
  } else if constexpr (Block::kScales == ScaleKind::kF32) {
    return group_scale<Block>(block, group) * static_cast<float>(-Block::zero_level(block));
  } else {
    return -(load_f16(block + Block::kScaleAt + 2) * static_cast<float>(Block::minimum_code(block, group)));
  }
}

}  // namespace lockstep
