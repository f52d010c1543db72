#pragma once

#include "backend/cpu/simd/kernels.h"
#include "backend/cpu/simd/lanes.h"
#include "formats/traits.h"

namespace lockstep::cpu {

// Each output is the sum, in order, of its split-K parts. Within a part, fused multiply-adds go column by column.
template <class Simd, DType kType>
struct FloatGemm {
  using L = Lanes<Simd>;
  using Floats = typename L::Floats;
  static constexpr int64_t kBytes = Traits<kType>::kBytes;
  static constexpr int64_t kColumnBytes = kBytes * kPanelRows;

  struct Part {
    const uint8_t* scales;  // 32 floats, or null for ones
    const uint8_t* values;  // [depth][32]
    int64_t depth;
    const float* in;
    int64_t in_stride;
    float* sums;
  };

  static Floats widen(const uint8_t* from) {
    static_assert(kType == DType::kF32 || kType == DType::kF16 || kType == DType::kBF16 || kType == DType::kFp8);
    if constexpr (kType == DType::kF16) return Simd::widen_f16(from);
    if constexpr (kType == DType::kBF16) return __builtin_bit_cast(Floats, Simd::widen_shorts(from) << 16);
    if constexpr (kType == DType::kFp8) return Simd::widen_e4m3(from);
    return L::load(from);
  }

  template <int kTokens, int kVectors>
  static void run_tile(const Part& part, int64_t token, int64_t row) {
    constexpr int kSums = kTokens * kVectors;
    const auto [scales, values, depth, all_in, in_stride, all_sums] = part;
    const float* in = all_in + token * in_stride;
    std::array<Floats, kSums> accumulators{};
    for (int64_t k = 0; k < depth; ++k) {
      const uint8_t* column = values + k * kColumnBytes;
      __builtin_prefetch(column + kPrefetchBytes, 0, 2);
      if constexpr (kColumnBytes > kCacheLine) __builtin_prefetch(column + kPrefetchBytes + kCacheLine, 0, 2);
      std::array<Floats, kVectors> weights;
      LOCKSTEP_UNROLL
      for (int v = 0; v < kVectors; ++v) weights[v] = widen(column + (row + v * L::kCount) * kBytes);
      LOCKSTEP_UNROLL
      for (int i = 0; i < kSums; ++i) {
        accumulators[i] = Simd::fma(weights[i % kVectors], L::splat(in[i / kVectors * in_stride + k]), accumulators[i]);
      }
    }
    LOCKSTEP_UNROLL
    for (int i = 0; i < kSums; ++i) {
      const int64_t lane = row + i % kVectors * L::kCount;
      float* sum = all_sums + (token + i / kVectors) * kPanelRows + lane;
      const Floats scale = scales == nullptr ? L::splat(1) : L::load(scales + lane * sizeof(float));
      L::store(sum, Simd::fma(accumulators[i], scale, L::load(sum)));
    }
  }

  template <int kTokens = Simd::kFloatTokens>
  static void run(const Part& part, int64_t tokens, int64_t token = 0) {
    // Few tokens need more vectors to hide the latency of the multiply-adds.
    constexpr int kVectors = kTokens <= 2 && L::kPerPanel >= 4 ? 4 : 2;
    for (; token + kTokens <= tokens; token += kTokens) {
      for (int64_t row = 0; row < kPanelRows; row += kVectors * L::kCount) {
        run_tile<kTokens, kVectors>(part, token, row);
      }
    }
    if constexpr (kTokens > 1) run<(kTokens > 4 ? 4 : kTokens / 2)>(part, tokens, token);
  }

  static void multiply(const PanelFormat& format, const uint8_t* panel, const Operand& in, float* sums) {
    memset(sums, 0, in.tokens * kPanelRows * sizeof(float));
    for (int64_t first = 0; first < format.cols; first += format.part_cols) {
      const uint8_t* scales = format.has_part_scales ? panel : nullptr;
      if (format.has_part_scales) panel += kPanelRows * sizeof(float);
      const int64_t depth = L::least(format.part_cols, format.cols - first);
      run({scales, panel, depth, in.floats + first, in.float_stride, sums}, in.tokens);
      panel += depth * kColumnBytes;
    }
  }
};

}  // namespace lockstep::cpu
