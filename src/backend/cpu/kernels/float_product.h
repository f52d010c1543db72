#pragma once

#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/kernels/lanes.h"

namespace lockstep::cpu {

enum class Element : uint8_t { kF32, kF16, kBf16, kE4m3, kInt8 };

enum class Fold : uint8_t {
  kReplace,   // sums = chain
  kContinue,  // the chain starts from sums
  kAdd,       // sums += chain * scales
};

// For each token and each of 32 outputs, one chain of fused multiply-adds along `depth`.
struct ChainWork {
  const uint8_t* panel;  // [depth][32]
  const uint8_t* next;   // what to prefetch meanwhile
  int64_t depth;
  const float* in;
  int64_t in_stride;
  float* sums;
  int64_t sums_stride;
  Fold fold;
  const uint8_t* scales = nullptr;  // 32 floats, or null for ones
};

template <class Simd, Element kElement>
struct FloatProduct {
  using L = Lanes<Simd>;
  using Floats = typename L::Floats;
  static constexpr int64_t kBytes = kElement == Element::kF32 ? 4 : (kElement <= Element::kBf16 ? 2 : 1);
  static constexpr int64_t kColumnBytes = kBytes * kPanelRows;

  static Floats widen(const uint8_t* from) {
    if constexpr (kElement == Element::kF32) return L::load(from);
    if constexpr (kElement == Element::kF16) return Simd::widen_f16(from);
    if constexpr (kElement == Element::kBf16) return __builtin_bit_cast(Floats, Simd::widen_shorts(from) << 16);
    if constexpr (kElement == Element::kE4m3) return Simd::widen_e4m3(from);
    return L::to_floats(Simd::widen_bytes(from));
  }

  template <int kTokens, int kVectors>
  static void run_tile(const ChainWork& work, int64_t token, int64_t row) {
    constexpr int kSums = kTokens * kVectors;
    const float* in = work.in + token * work.in_stride;
    const auto sum_at = [first = work.sums + token * work.sums_stride + row, stride = work.sums_stride](int i) {
      return first + i / kVectors * stride + i % kVectors * L::kCount;
    };
    std::array<Floats, kSums> chains;
    LOCKSTEP_UNROLL
    for (int i = 0; i < kSums; ++i) chains[i] = work.fold == Fold::kContinue ? L::load(sum_at(i)) : Floats{};
    for (int64_t k = 0; k < work.depth; ++k) {
      __builtin_prefetch(work.next + k * kColumnBytes, 0, 2);
      if constexpr (kColumnBytes > kCacheLine) __builtin_prefetch(work.next + k * kColumnBytes + kCacheLine, 0, 2);
      std::array<Floats, kVectors> weights;
      LOCKSTEP_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        weights[v] = widen(work.panel + k * kColumnBytes + (row + v * L::kCount) * kBytes);
      }
      LOCKSTEP_UNROLL
      for (int i = 0; i < kSums; ++i) {
        chains[i] = Simd::fma(weights[i % kVectors], L::splat(in[i / kVectors * work.in_stride + k]), chains[i]);
      }
    }
    if (work.fold == Fold::kAdd) {
      LOCKSTEP_UNROLL
      for (int i = 0; i < kSums; ++i) {
        const int64_t scale_at = (row + i % kVectors * L::kCount) * sizeof(float);
        const Floats scale = work.scales == nullptr ? L::splat(1) : L::load(work.scales + scale_at);
        chains[i] = Simd::fma(chains[i], scale, L::load(sum_at(i)));
      }
    }
    LOCKSTEP_UNROLL
    for (int i = 0; i < kSums; ++i) L::store(sum_at(i), chains[i]);
  }

  template <int kTokens = Simd::kChainTokens>
  static void run(const ChainWork& work, int64_t tokens, int64_t token = 0) {
    // Few tokens need more vectors to hide the latency of the chains.
    constexpr int kVectors = kTokens <= 2 && L::kPerPanel >= 4 ? 4 : 2;
    for (; token + kTokens <= tokens; token += kTokens) {
      for (int64_t row = 0; row < kPanelRows; row += kVectors * L::kCount)
        run_tile<kTokens, kVectors>(work, token, row);
    }
    if constexpr (kTokens > 1) run<(kTokens > 4 ? 4 : kTokens / 2)>(work, tokens, token);
  }

  static void multiply(const PanelFormat& format, const uint8_t* panel, const Operand& in, float* sums) {
    constexpr int64_t kPrefetchBytes = 4096;
    memset(sums, 0, in.tokens * kPanelRows * sizeof(float));
    for (int64_t first = 0; first < format.cols; first += format.segment_cols) {
      const uint8_t* scales = format.has_segment_scales ? panel : nullptr;
      if (format.has_segment_scales) panel += kPanelRows * sizeof(float);
      const int64_t depth = L::least(format.segment_cols, format.cols - first);
      run({panel, panel + kPrefetchBytes, depth, in.floats + first, in.float_stride, sums, kPanelRows, Fold::kAdd,
           scales},
          in.tokens);
      panel += depth * kColumnBytes;
    }
  }
};

template <class Simd>
void multiply_floats(const PanelFormat& format, const uint8_t* panel, const Operand& in, float* sums) {
  switch (format.type) {
    case DType::kF16:
      return FloatProduct<Simd, Element::kF16>::multiply(format, panel, in, sums);
    case DType::kBF16:
      return FloatProduct<Simd, Element::kBf16>::multiply(format, panel, in, sums);
    case DType::kFp8:
      return FloatProduct<Simd, Element::kE4m3>::multiply(format, panel, in, sums);
    default:
      return FloatProduct<Simd, Element::kF32>::multiply(format, panel, in, sums);
  }
}

}  // namespace lockstep::cpu
