#pragma once

// Blocks of 32 evenly spaced levels with one scale. traits.h describes the interface.

#include <cstdint>
#include <span>
#include <string_view>

#include "formats/dtype.h"
#include "formats/scalars.h"

namespace lockstep {

// Value i of a run whose first half lies in the low nibbles of `kRunBytes` bytes and second half in the high ones.
template <int kRunBytes>
LOCKSTEP_HOST_DEVICE inline int split_nibble(const uint8_t* runs, int i) {
  return (runs[i / (2 * kRunBytes) * kRunBytes + i % kRunBytes] >> (i / kRunBytes % 2 * 4)) & 15;
}

LOCKSTEP_HOST_DEVICE inline int bit_at(const uint8_t* bits, int i) { return (bits[i / 8] >> (i % 8)) & 1; }

LOCKSTEP_HOST_DEVICE constexpr int signed_byte(int byte) { return (byte ^ 128) - 128; }

// What all block formats share.
template <ScaleKind kKind, bool kWithOffsets = false>
struct ScaledBlock {
  static constexpr std::string_view kSafetensorsName = {};
  static constexpr Encoding kEncoding = Encoding::kBlocks;
  static constexpr ScaleKind kScales = kKind;
  static constexpr bool kHasOffset = kWithOffsets;
  static constexpr float kScaleUnit = 1;
};

// [f16 scale | f16 offset, if any | 32 fifth bits, if any | 16 bytes of nibbles]
template <int kCodeBits, bool kWithOffset>
struct LinearBlock : ScaledBlock<ScaleKind::kF16, kWithOffset> {
  static constexpr int kCodesAt = kWithOffset ? 4 : 2;
  static constexpr int kValues = 32, kBytes = kCodesAt + 4 * kCodeBits, kGroup = 32, kBits = kCodeBits, kScaleAt = 0;

  LOCKSTEP_HOST_DEVICE static int code(const uint8_t* block, int i) {
    return split_nibble<16>(block + kBytes - 16, i) | (kBits == 5 ? bit_at(block + kCodesAt, i) << 4 : 0);
  }
  LOCKSTEP_HOST_DEVICE static constexpr int level(int code) { return kWithOffset ? code : code - (1 << (kBits - 1)); }
  static void quantize(std::span<const float> values, uint8_t* block);
};

template <>
struct Traits<DType::kQ4_0> : LinearBlock<4, false> {
  static constexpr std::string_view kName = "Q4_0";
  static constexpr GgufFacts kGguf = {.tensor_type = 2, .file_type = 2};
  static constexpr float kRandomRms = 4.64F;
};

template <>
struct Traits<DType::kQ4_1> : LinearBlock<4, true> {
  static constexpr std::string_view kName = "Q4_1";
  static constexpr GgufFacts kGguf = {.tensor_type = 3, .file_type = 3};
  static constexpr float kRandomRms = 4.61F, kRandomCentre = -7.5F;
};

template <>
struct Traits<DType::kQ5_0> : LinearBlock<5, false> {
  static constexpr std::string_view kName = "Q5_0";
  static constexpr GgufFacts kGguf = {.tensor_type = 6, .file_type = 8};
  static constexpr float kRandomRms = 9.25F;
};

template <>
struct Traits<DType::kQ5_1> : LinearBlock<5, true> {
  static constexpr std::string_view kName = "Q5_1";
  static constexpr GgufFacts kGguf = {.tensor_type = 7, .file_type = 9};
  static constexpr float kRandomRms = 9.23F, kRandomCentre = -15.5F;
};

// [f16 scale | 32 signed bytes]
template <>
struct Traits<DType::kQ8_0> : ScaledBlock<ScaleKind::kF16> {
  static constexpr std::string_view kName = "Q8_0";
  static constexpr GgufFacts kGguf = {.tensor_type = 8, .file_type = 7};
  static constexpr int kValues = 32, kBytes = 34, kGroup = 32, kBits = 8, kScaleAt = 0;
  static constexpr float kRandomRms = 73.9F;

  LOCKSTEP_HOST_DEVICE static int code(const uint8_t* block, int i) { return block[2 + i]; }
  LOCKSTEP_HOST_DEVICE static constexpr int level(int code) { return signed_byte(code); }
  static void quantize(std::span<const float> values, uint8_t* block);
};

}  // namespace lockstep
