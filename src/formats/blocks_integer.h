#pragma once

// The int4 and int8 matrices of safetensors files. No file holds these blocks: integer_repacker.h makes them from the
// tensors of compressed-tensors, GPTQ and AWQ, and loses nothing. traits.h describes the interface.

#include <cstdint>
#include <string_view>

#include "formats/blocks_linear.h"
#include "formats/dtype.h"

namespace lockstep {

// [f32 scale | the level of the zero point, if any | 32 codes, the first in the lowest bits]
template <int kCodeBits, bool kWithZeroPoint>
struct IntegerBlock : ScaledBlock<ScaleKind::kF32, kWithZeroPoint> {
  static constexpr GgufFacts kGguf = {};
  static constexpr int kCodesAt = kWithZeroPoint ? 5 : 4;
  static constexpr int kValues = 32, kBytes = kCodesAt + 4 * kCodeBits, kGroup = 32, kBits = kCodeBits, kScaleAt = 0;

  LOCKSTEP_HOST_DEVICE static int code(const uint8_t* block, int i) {
    return kBits == 4 ? split_nibble<1>(block + kCodesAt, i) : block[kCodesAt + i];
  }
  LOCKSTEP_HOST_DEVICE static constexpr int level(int code) { return code - (1 << (kBits - 1)); }
  LOCKSTEP_HOST_DEVICE static int zero_level(const uint8_t* block) {
    return kWithZeroPoint ? signed_byte(block[4]) : 0;
  }
};

template <>
struct Traits<DType::kInt4> : IntegerBlock<4, false> {
  static constexpr std::string_view kName = "INT4";
  static constexpr float kRandomRms = 4.64F;
};

template <>
struct Traits<DType::kInt4Asym> : IntegerBlock<4, true> {
  static constexpr std::string_view kName = "INT4_ASYM";
  static constexpr float kRandomRms = 4.74F;
};

template <>
struct Traits<DType::kInt8> : IntegerBlock<8, false> {
  static constexpr std::string_view kName = "INT8";
  static constexpr float kRandomRms = 73.9F;
};

template <>
struct Traits<DType::kInt8Asym> : IntegerBlock<8, true> {
  static constexpr std::string_view kName = "INT8_ASYM";
  static constexpr float kRandomRms = 76.2F;
};

}  // namespace lockstep
