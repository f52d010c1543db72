#pragma once

// Blocks whose values come in runs of four or eight, each an entry of a codebook in grids.h. Beside the interface of
// traits.h, these formats have:
//   kGrid, kRun          the codebook, and the values in one of its entries
//   entry(block, run)    the index of a run's entry
//   sign(block, i)       1 if value i is negated; in the IQ1 types, if its run is shifted down

#include <cstdint>
#include <span>
#include <string_view>

#include "formats/blocks_linear.h"
#include "formats/dtype.h"
#include "formats/grids.h"
#include "formats/scalars.h"

namespace lockstep {

// A code is a digit of the entry, under the sign.
template <class Block, int kRunValues>
struct GridBlock : ScaledBlock<ScaleKind::kTwoLevel> {
  static constexpr int kValues = 256, kRun = kRunValues, kDigitBits = kRun == 8 ? 2 : 3, kBits = kDigitBits + 1;

  static constexpr int digit(int entry, int i) {
    return Block::kGrid[entry] >> (i * kDigitBits) & ((1 << kDigitBits) - 1);
  }
  static int code(const uint8_t* block, int i) {
    return digit(Block::entry(block, i / kRun), i % kRun) | Block::sign(block, i) << kDigitBits;
  }
};

// Eight values store seven signs. The last makes the number of negated values even.
LOCKSTEP_HOST_DEVICE inline int sign_with_parity(uint32_t seven, int i) {
  if (i < 7) return static_cast<int>(seven >> i & 1);
  return 0x6996 >> ((seven ^ (seven >> 4 & 7)) & 15) & 1;
}

// Levels are eight times the values -1, 0 and 1, shifted up or down by an eighth. No entry has the digit 3.
template <class Block>
struct Iq1Block : GridBlock<Block, 8> {
  static constexpr std::span<const uint16_t> kGrid = kIq1Grid;
  static constexpr float kScaleUnit = 0.125F, kRandomRms = 7.2F;

  LOCKSTEP_HOST_DEVICE static constexpr int level(int code) {
    return code % 4 == 3 ? 0 : 8 * (code % 4 - 1) + (code < 4 ? 1 : -1);
  }
};

// [f16 scale | 32 low bytes of indices | for each 32 values, 16 bits: 4 x 3 high bits, a 3-bit scale and the shift]
template <>
struct Traits<DType::kIQ1_S> : Iq1Block<Traits<DType::kIQ1_S>> {
  static constexpr std::string_view kName = "IQ1_S";
  static constexpr GgufFacts kGguf = {.tensor_type = 19, .file_type = 24, .fallback = DType::kIQ4_NL};
  static constexpr int kBytes = 50, kGroup = 32, kScaleAt = 0;

  LOCKSTEP_HOST_DEVICE static int group_bits(const uint8_t* block, int group) {
    return load_unaligned<uint16_t>(block + 34 + 2 * int64_t{group});
  }
  LOCKSTEP_HOST_DEVICE static int entry(const uint8_t* block, int run) {
    return block[2 + run] | (group_bits(block, run / 4) >> (run % 4 * 3) & 7) << 8;
  }
  LOCKSTEP_HOST_DEVICE static int sign(const uint8_t* block, int i) { return group_bits(block, i / 32) >> 15; }
  LOCKSTEP_HOST_DEVICE static int scale_code(const uint8_t* block, int group) {
    return 1 + 2 * (group_bits(block, group) >> 12 & 7);
  }
};

// [32 low bytes of indices | 32 nibbles: 3 high bits under the shift | 4 x 16 bits: four 3-bit scales under a nibble]
// Those last four nibbles make the F16 scale.
template <>
struct Traits<DType::kIQ1_M> : Iq1Block<Traits<DType::kIQ1_M>> {
  static constexpr std::string_view kName = "IQ1_M";
  static constexpr GgufFacts kGguf = {.tensor_type = 29, .file_type = 31, .fallback = DType::kIQ4_NL};
  static constexpr int kBytes = 56, kGroup = 16;

  LOCKSTEP_HOST_DEVICE static int entry(const uint8_t* block, int run) {
    return block[run] | (split_nibble<1>(block + 32, run) & 7) << 8;
  }
  LOCKSTEP_HOST_DEVICE static int sign(const uint8_t* block, int i) { return split_nibble<1>(block + 32, i / 8) >> 3; }
  LOCKSTEP_HOST_DEVICE static int scale_code(const uint8_t* block, int group) {
    return 1 + 2 * (load_unaligned<uint16_t>(block + 48 + int64_t{group} / 4 * 2) >> (group % 4 * 3) & 7);
  }
  LOCKSTEP_HOST_DEVICE static uint16_t scale_word(const uint8_t* block) {
    return static_cast<uint16_t>(block[49] >> 4 | (block[51] & 0xF0) | block[53] >> 4 << 8 | block[55] >> 4 << 12);
  }
  static void set_scale_word(uint8_t* block, uint16_t word) {
    for (int i = 0; i < 4; ++i) block[49 + 2 * i] = (block[49 + 2 * i] & 15) | (word >> (4 * i) & 15) << 4;
  }
};

template <class Block>
struct Iq2Block : GridBlock<Block, 8> {
  static constexpr int kScaleAt = 0;
  static constexpr float kScaleUnit = 0.125F;

  // The magnitudes are 8, 25 and 43. No entry has the digit 3.
  LOCKSTEP_HOST_DEVICE static constexpr int level(int code) {
    return (0x2B1908 >> (code % 4 * 8) & 255) * (code < 4 ? 1 : -1);
  }
};

// [f16 scale | for each 32 values: 4 indices, then a word of 4 x 7 signs under a 4-bit scale]
template <>
struct Traits<DType::kIQ2_XXS> : Iq2Block<Traits<DType::kIQ2_XXS>> {
  static constexpr std::string_view kName = "IQ2_XXS";
  static constexpr GgufFacts kGguf = {.tensor_type = 16, .file_type = 19, .fallback = DType::kIQ4_NL};
  static constexpr std::span<const uint16_t> kGrid = kIq2XxsGrid;
  static constexpr int kBytes = 66, kGroup = 32;
  static constexpr float kRandomRms = 53.1F;

  LOCKSTEP_HOST_DEVICE static int entry(const uint8_t* block, int run) { return block[2 + run / 4 * 8 + run % 4]; }
  LOCKSTEP_HOST_DEVICE static int sign(const uint8_t* block, int i) {
    return sign_with_parity(load_unaligned<uint32_t>(block + 6 + int64_t{i} / 32 * 8) >> (i / 8 % 4 * 7), i % 8);
  }
  LOCKSTEP_HOST_DEVICE static int scale_code(const uint8_t* block, int group) {
    return 1 + 2 * (block[9 + 8 * group] >> 4);
  }
};

// [f16 scale | 32 x 16 bits: a 9-bit index under 7 signs | sixteen 4-bit scales]
template <>
struct Traits<DType::kIQ2_XS> : Iq2Block<Traits<DType::kIQ2_XS>> {
  static constexpr std::string_view kName = "IQ2_XS";
  static constexpr GgufFacts kGguf = {.tensor_type = 17, .file_type = 20, .fallback = DType::kIQ4_NL};
  static constexpr std::span<const uint16_t> kGrid = kIq2XsGrid;
  static constexpr int kBytes = 74, kGroup = 16;
  static constexpr float kRandomRms = 55.7F;

  LOCKSTEP_HOST_DEVICE static int entry(const uint8_t* block, int run) {
    return block[2 + 2 * run] | (block[3 + 2 * run] & 1) << 8;
  }
  LOCKSTEP_HOST_DEVICE static int sign(const uint8_t* block, int i) {
    return sign_with_parity(block[3 + i / 8 * 2] >> 1, i % 8);
  }
  LOCKSTEP_HOST_DEVICE static int scale_code(const uint8_t* block, int group) {
    return 1 + 2 * split_nibble<1>(block + 66, group);
  }
};

// [f16 scale | 32 low bytes of indices | 256 signs | 32 high pairs of indices | sixteen 4-bit scales]
template <>
struct Traits<DType::kIQ2_S> : Iq2Block<Traits<DType::kIQ2_S>> {
  static constexpr std::string_view kName = "IQ2_S";
  static constexpr GgufFacts kGguf = {.tensor_type = 22, .file_type = 28, .fallback = DType::kIQ4_NL};
  static constexpr std::span<const uint16_t> kGrid = kIq2SGrid;
  static constexpr int kBytes = 82, kGroup = 16;
  static constexpr float kRandomRms = 56.4F;

  LOCKSTEP_HOST_DEVICE static int entry(const uint8_t* block, int run) {
    return block[2 + run] | (block[66 + run / 4] >> (run % 4 * 2) & 3) << 8;
  }
  LOCKSTEP_HOST_DEVICE static int sign(const uint8_t* block, int i) { return bit_at(block + 34, i); }
  LOCKSTEP_HOST_DEVICE static int scale_code(const uint8_t* block, int group) {
    return 1 + 2 * split_nibble<1>(block + 74, group);
  }
};

// [f16 scale | 64 indices | for each 32 values, a word of 4 x 7 signs under a 4-bit scale]
template <>
struct Traits<DType::kIQ3_XXS> : GridBlock<Traits<DType::kIQ3_XXS>, 4> {
  static constexpr std::string_view kName = "IQ3_XXS";
  static constexpr GgufFacts kGguf = {.tensor_type = 18, .file_type = 23, .fallback = DType::kIQ4_NL};
  static constexpr std::span<const uint16_t> kGrid = kIq3XxsGrid;
  static constexpr int kBytes = 98, kGroup = 32, kScaleAt = 0;
  static constexpr float kScaleUnit = 0.25F, kRandomRms = 142;

  LOCKSTEP_HOST_DEVICE static int entry(const uint8_t* block, int run) { return block[2 + run]; }
  LOCKSTEP_HOST_DEVICE static int sign(const uint8_t* block, int i) {
    return sign_with_parity(load_unaligned<uint32_t>(block + 66 + int64_t{i} / 32 * 4) >> (i / 8 % 4 * 7), i % 8);
  }
  LOCKSTEP_HOST_DEVICE static constexpr int level(int code) {
    return (code % 8 == 7 ? 62 : 4 + 8 * (code % 8)) * (code < 8 ? 1 : -1);
  }
  LOCKSTEP_HOST_DEVICE static int scale_code(const uint8_t* block, int group) {
    return 1 + 2 * (block[69 + 4 * group] >> 4);
  }
};

// [f16 scale | 64 low bytes of indices | their 64 ninth bits | 256 signs | eight 4-bit scales]
template <>
struct Traits<DType::kIQ3_S> : GridBlock<Traits<DType::kIQ3_S>, 4> {
  static constexpr std::string_view kName = "IQ3_S";
  static constexpr GgufFacts kGguf = {.tensor_type = 21, .file_type = 26, .fallback = DType::kIQ4_NL};
  static constexpr std::span<const uint16_t> kGrid = kIq3SGrid;
  static constexpr int kBytes = 110, kGroup = 32, kScaleAt = 0;
  static constexpr float kRandomRms = 138;

  LOCKSTEP_HOST_DEVICE static int entry(const uint8_t* block, int run) {
    return block[2 + run] | bit_at(block + 66, run) << 8;
  }
  LOCKSTEP_HOST_DEVICE static int sign(const uint8_t* block, int i) { return bit_at(block + 74, i); }
  LOCKSTEP_HOST_DEVICE static constexpr int level(int code) { return (1 + 2 * (code % 8)) * (code < 8 ? 1 : -1); }
  LOCKSTEP_HOST_DEVICE static int scale_code(const uint8_t* block, int group) {
    return 1 + 2 * split_nibble<1>(block + 106, group);
  }
};

}  // namespace lockstep
