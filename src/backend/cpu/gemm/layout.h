#pragma once

// How operands lie in memory for the kernels. A panel interleaves 32 outputs, so that each vector lane owns one sum
// and the vector width cannot change a bit.

#include <array>
#include <cstdint>

#include "formats/dtype.h"

namespace lockstep::cpu {

inline constexpr int64_t kPanelRows = 32;
inline constexpr int64_t kCacheLine = 64;

// ---- Quantised GEMMs ----

inline constexpr int64_t kBlockCols = 32;
inline constexpr int64_t kBlocksPerSuper = 8;
// A word holds the codes of 4 consecutive columns, and a stripe holds one word for each row of a panel.
inline constexpr int kBlockWords = 8;
inline constexpr int64_t kStripeBytes = 4 * kPanelRows;

// An integer sum that starts from the bits of this float ends as the bits of the float plus the sum.
inline constexpr float kOrigin = 0x1.8p23F;
inline constexpr int32_t kOriginBits = 0x4B400000;
// Dot products start from kOriginBits - bias * sum of the codes. Blocks hold that for the commonest biases.
inline constexpr int kWholeBias = 128;
inline constexpr int kHalfBias = 32;

// 32 activations of one token: value = scale * code.
struct ActivationBlock {
  std::array<int8_t, kBlockCols> codes;
  float scale;
  float sum;  // of the codes
  int32_t whole_start;
  std::array<int32_t, 2> half_starts;
};

// A panel is a run of blocks: `bits` stripes of codes, each group's 32 scales, then each group's 32 offsets.
// With two-level scales, 32 F16 scales and 32 F16 offsets go before every eighth block. With F32 scales, an offset
// is the level of the zero point.
struct QuantLayout {
  int bits = 0;
  int groups = 1;
  ScaleKind scales = ScaleKind::kF16;
  int bias = 0;  // level + bias is the unsigned byte that is multiplied: the code itself, or its table entry
  bool has_table = false;
  bool has_offset = false;

  constexpr int largest_byte() const { return has_table ? 2 * bias - 1 : (1 << bits) - 1; }
  constexpr int64_t offset_bytes() const { return kPanelRows * (scales == ScaleKind::kF16 ? 2 : 1); }
  constexpr int64_t scale_bytes() const { return scales == ScaleKind::kF32 ? 4 * kPanelRows : offset_bytes(); }
  constexpr int64_t scales_at(int group) const { return bits * kStripeBytes + group * scale_bytes(); }
  constexpr int64_t offsets_at(int group) const { return scales_at(groups) + group * offset_bytes(); }
  constexpr int64_t block_bytes() const { return offsets_at(has_offset ? groups : 0); }
  constexpr int64_t header_bytes() const {
    return scales == ScaleKind::kTwoLevel ? 2 * kPanelRows * (has_offset ? 2 : 1) : 0;
  }
  constexpr int64_t header_at(int64_t block) const {
    return block / kBlocksPerSuper * (header_bytes() + kBlocksPerSuper * block_bytes());
  }
  constexpr int64_t block_at(int64_t block) const {
    return header_at(block) + header_bytes() + block % kBlocksPerSuper * block_bytes();
  }
};

// Codes are cut into planes of 8, 4, 2 and 1 bits, lowest bits first. A plane of width w fills w stripes.
struct PlaneSlot {
  int first_bit;  // of the code
  int stripe;
  int shift;
  uint32_t mask;
};

constexpr PlaneSlot plane_slot(int bits, int width, int word) {
  const int first_bit = bits & ~(2 * width - 1);
  const int words_per_stripe = 8 / width;
  return {first_bit, first_bit + word / words_per_stripe, word % words_per_stripe * width,
          ((1U << width) - 1) * 0x01010101U};
}

// Word `word` of a block's codes, for one row or a vector of rows.
template <int kBits, class LoadStripe>
[[gnu::always_inline]] inline auto join_planes(int word, const LoadStripe& load_stripe) {
  decltype(load_stripe(0)) codes{};
#pragma GCC unroll 4
  for (int step = 0; step < 4; ++step) {
    const int width = 8 >> step;
    if ((kBits & width) == 0) continue;
    const PlaneSlot slot = plane_slot(kBits, width, word);
    const auto stripe = load_stripe(slot.stripe);
    const int excess = slot.shift - slot.first_bit;
    codes |= (excess >= 0 ? stripe >> excess : stripe << -excess) & (slot.mask << slot.first_bit);
  }
  return codes;
}

// Kernels read an E4M3 byte as its value over this, which is what moving its bits into an F16 gives.
inline constexpr float kE4m3Shortfall = 256;

}  // namespace lockstep::cpu
