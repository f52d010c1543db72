#pragma once

// Blocks whose codes index a table of levels. traits.h describes the interface.

#include <cstdint>
#include <span>
#include <string_view>

#include "formats/blocks_linear.h"
#include "formats/dtype.h"
#include "formats/scalars.h"

namespace lockstep {

// The levels -127 -104 -83 -65 -49 -35 -22 -10 and 1 13 25 38 53 69 89 113, a byte each, need no memory this way.
LOCKSTEP_HOST_DEVICE constexpr int iq4_level(int code) {
  const uint64_t levels = code < 8 ? 0xF6EADDCFBFAD9881 : 0x7159453526190D01;
  return signed_byte(static_cast<int>((levels >> (code % 8 * 8)) & 255));
}

// [f16 scale | 16 bytes of nibbles]
template <>
struct Traits<DType::kIQ4_NL> : ScaledBlock<ScaleKind::kF16> {
  static constexpr std::string_view kName = "IQ4_NL";
  static constexpr GgufFacts kGguf = {.tensor_type = 20, .file_type = 25};
  static constexpr int kValues = 32, kBytes = 18, kGroup = 32, kBits = 4, kScaleAt = 0;
  static constexpr float kRandomRms = 67.4F;

  LOCKSTEP_HOST_DEVICE static int code(const uint8_t* block, int i) { return split_nibble<16>(block + 2, i); }
  LOCKSTEP_HOST_DEVICE static constexpr int level(int code) { return iq4_level(code); }
};

// [f16 scale | 2 bytes of high scale bits | 4 bytes of low ones | 128 bytes of nibbles]
template <>
struct Traits<DType::kIQ4_XS> : ScaledBlock<ScaleKind::kTwoLevel> {
  static constexpr std::string_view kName = "IQ4_XS";
  static constexpr GgufFacts kGguf = {.tensor_type = 23, .file_type = 30, .fallback = DType::kIQ4_NL};
  static constexpr int kValues = 256, kBytes = 136, kGroup = 32, kBits = 4, kScaleAt = 0;
  static constexpr float kRandomRms = 1245;

  LOCKSTEP_HOST_DEVICE static int code(const uint8_t* block, int i) { return split_nibble<16>(block + 8, i); }
  LOCKSTEP_HOST_DEVICE static constexpr int level(int code) { return iq4_level(code); }
  LOCKSTEP_HOST_DEVICE static int scale_code(const uint8_t* block, int group) {
    const int high = (load_unaligned<uint16_t>(block + 2) >> (2 * group)) & 3;
    return (split_nibble<1>(block + 4, group) | (high << 4)) - 32;
  }
};

// Twice the E2M1 value, which makes it an integer.
LOCKSTEP_HOST_DEVICE constexpr int e2m1_level(int code) {
  const int magnitude = static_cast<int>((0xC8643210U >> (code % 8 * 4)) & 15);
  return code < 8 ? magnitude : -magnitude;
}

// [4 unsigned E4M3 scales | 4 runs of 8 bytes of E2M1 codes]
template <>
struct Traits<DType::kNvfp4> : ScaledBlock<ScaleKind::kE4m3> {
  static constexpr std::string_view kName = "NVFP4";
  static constexpr GgufFacts kGguf = {.tensor_type = 40, .file_type = 39, .fallback = DType::kQ8_0};
  static constexpr int kValues = 64, kBytes = 36, kGroup = 16, kBits = 4;
  static constexpr float kScaleUnit = 0.5F;

  LOCKSTEP_HOST_DEVICE static int code(const uint8_t* block, int i) { return split_nibble<8>(block + 4, i); }
  LOCKSTEP_HOST_DEVICE static constexpr int level(int code) { return e2m1_level(code); }
  // As in ggml, the byte 0x7F means zero and the sign bit is ignored.
  LOCKSTEP_HOST_DEVICE static uint8_t scale_code(const uint8_t* block, int group) {
    return block[group] == 0x7F ? 0 : block[group] & 0x7F;
  }
  static void quantize(std::span<const float> values, uint8_t* block);
};

// [E8M0 scale | 16 bytes of E2M1 codes]
template <>
struct Traits<DType::kMxfp4> : ScaledBlock<ScaleKind::kE8m0> {
  static constexpr std::string_view kName = "MXFP4";
  static constexpr GgufFacts kGguf = {.tensor_type = 39, .file_type = 38};
  static constexpr int kValues = 32, kBytes = 17, kGroup = 32, kBits = 4;
  static constexpr float kScaleUnit = 0.5F;

  LOCKSTEP_HOST_DEVICE static int code(const uint8_t* block, int i) { return split_nibble<16>(block + 1, i); }
  LOCKSTEP_HOST_DEVICE static constexpr int level(int code) { return e2m1_level(code); }
  LOCKSTEP_HOST_DEVICE static uint8_t scale_code(const uint8_t* block, int /*group*/) { return block[0]; }
};

using Nvfp4 = Traits<DType::kNvfp4>;
using Mxfp4 = Traits<DType::kMxfp4>;

}  // namespace lockstep
