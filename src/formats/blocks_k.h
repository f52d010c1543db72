#pragma once

// Blocks of 256 values whose group scales are themselves quantised. traits.h describes the interface.

#include <cstdint>
#include <span>
#include <string_view>

#include "formats/blocks_linear.h"
#include "formats/dtype.h"
#include "formats/scalars.h"

namespace lockstep {

// Bit i of a 32-byte plane that holds value i in bit i / 32 of byte i % 32.
LOCKSTEP_HOST_DEVICE inline int plane_bit(const uint8_t* plane, int i) { return (plane[i % 32] >> (i / 32)) & 1; }

// Two bits of value i from runs of 32 bytes, each of which holds 128 values.
LOCKSTEP_HOST_DEVICE inline int plane_pair(const uint8_t* runs, int i) {
  return (runs[i / 128 * 32 + i % 32] >> (i / 32 % 4 * 2)) & 3;
}

// [16 bytes, each a 4-bit scale under a 4-bit minimum | 64 bytes of pairs | f16 scale | f16 scale of minimums]
template <>
struct Traits<DType::kQ2_K> : ScaledBlock<ScaleKind::kTwoLevel, true> {
  static constexpr std::string_view kName = "Q2_K";
  static constexpr GgufFacts kGguf = {.tensor_type = 10, .file_type = 10, .fallback = DType::kQ4_0};
  static constexpr int kValues = 256, kBytes = 84, kGroup = 16, kBits = 2, kScaleAt = 80;
  static constexpr float kRandomRms = 13.87F, kRandomCentre = 1.5F;

  LOCKSTEP_HOST_DEVICE static int code(const uint8_t* block, int i) { return plane_pair(block + 16, i); }
  LOCKSTEP_HOST_DEVICE static constexpr int level(int code) { return code; }
  LOCKSTEP_HOST_DEVICE static int scale_code(const uint8_t* block, int group) { return block[group] & 15; }
  LOCKSTEP_HOST_DEVICE static int minimum_code(const uint8_t* block, int group) { return block[group] >> 4; }
};

// [32 bytes of third bits | 64 bytes of low pairs | sixteen 6-bit scales | f16 scale]
template <>
struct Traits<DType::kQ3_K> : ScaledBlock<ScaleKind::kTwoLevel> {
  static constexpr std::string_view kName = "Q3_K";
  static constexpr GgufFacts kGguf = {.tensor_type = 11, .file_type = 11, .fallback = DType::kQ4_0};
  static constexpr int kValues = 256, kBytes = 110, kGroup = 16, kBits = 3, kScaleAt = 108;
  static constexpr float kRandomRms = 43.3F;

  LOCKSTEP_HOST_DEVICE static int code(const uint8_t* block, int i) {
    return plane_pair(block + 32, i) | (plane_bit(block, i) << 2);
  }
  LOCKSTEP_HOST_DEVICE static constexpr int level(int code) { return code - 4; }
  LOCKSTEP_HOST_DEVICE static int scale_code(const uint8_t* block, int group) {
    const int high = (block[104 + group % 4] >> (group / 4 * 2)) & 3;
    return (split_nibble<8>(block + 96, group) | (high << 4)) - 32;
  }
};

// [f16 scale | f16 scale of minimums | eight 6-bit scales and minimums | 256 fifth bits, if any | 128 bytes of nibbles]
template <int kCodeBits>
struct KBlockWithMinimums : ScaledBlock<ScaleKind::kTwoLevel, true> {
  static constexpr int kValues = 256, kBytes = 16 + 32 * kCodeBits, kGroup = 32, kBits = kCodeBits, kScaleAt = 0;

  LOCKSTEP_HOST_DEVICE static int code(const uint8_t* block, int i) {
    return split_nibble<32>(block + kBytes - 128, i) | (kBits == 5 ? plane_bit(block + 16, i) << 4 : 0);
  }
  LOCKSTEP_HOST_DEVICE static constexpr int level(int code) { return code; }
  // The last four groups have their low nibbles in bytes 12 to 15, and their top bits above those of the first four.
  LOCKSTEP_HOST_DEVICE static int scale_code(const uint8_t* block, int group) {
    return group < 4 ? block[group + 4] & 63 : (block[group + 8] & 15) | ((block[group] >> 6) << 4);
  }
  LOCKSTEP_HOST_DEVICE static int minimum_code(const uint8_t* block, int group) {
    return group < 4 ? block[group + 8] & 63 : (block[group + 8] >> 4) | ((block[group + 4] >> 6) << 4);
  }
  static void quantize(std::span<const float> values, uint8_t* block);
};

template <>
struct Traits<DType::kQ4_K> : KBlockWithMinimums<4> {
  static constexpr std::string_view kName = "Q4_K";
  static constexpr GgufFacts kGguf = {.tensor_type = 12, .file_type = 14, .fallback = DType::kQ5_0, .has_mix = true};
  static constexpr float kRandomRms = 258, kRandomCentre = 7.5F;
};

template <>
struct Traits<DType::kQ5_K> : KBlockWithMinimums<5> {
  static constexpr std::string_view kName = "Q5_K";
  static constexpr GgufFacts kGguf = {.tensor_type = 13, .file_type = 16, .fallback = DType::kQ5_1, .has_mix = true};
  static constexpr float kRandomRms = 527, kRandomCentre = 15.5F;
};

// [128 bytes of low nibbles | 64 bytes of high pairs | 16 signed scales | f16 scale]
template <>
struct Traits<DType::kQ6_K> : ScaledBlock<ScaleKind::kTwoLevel> {
  static constexpr std::string_view kName = "Q6_K";
  static constexpr GgufFacts kGguf = {.tensor_type = 14, .file_type = 18, .fallback = DType::kQ8_0};
  static constexpr int kValues = 256, kBytes = 210, kGroup = 16, kBits = 6, kScaleAt = 208;
  static constexpr float kRandomRms = 1365;

  LOCKSTEP_HOST_DEVICE static int code(const uint8_t* block, int i) {
    return split_nibble<64>(block, i) | (plane_pair(block + 128, i) << 4);
  }
  LOCKSTEP_HOST_DEVICE static constexpr int level(int code) { return code - 32; }
  LOCKSTEP_HOST_DEVICE static int scale_code(const uint8_t* block, int group) {
    return signed_byte(block[192 + group]);
  }
  static void quantize(std::span<const float> values, uint8_t* block);
};

}  // namespace lockstep
