#pragma once

#include "backend/cpu/simd/kernels.h"
#include "backend/cpu/simd/lanes.h"

namespace lockstep::cpu {

// The indexer's scores. Each lane owns one pool, and heads are added in order.
template <class Simd>
struct PoolKernels {
  using L = Lanes<Simd>;
  using Floats = typename L::Floats;

  template <int kHeads = 8>
  static Floats add_heads(const PoolScoring& work, const float* keys, int64_t head, Floats score) {
    for (; head + kHeads <= work.heads; head += kHeads) {
      const float* queries = work.queries + head * work.size;
      std::array<Floats, kHeads> dots{};
      for (int64_t channel = 0; channel < work.size; ++channel) {
        const Floats key = L::load(keys + channel * work.lanes);
        LOCKSTEP_UNROLL
        for (int i = 0; i < kHeads; ++i) dots[i] = Simd::fma(key, L::splat(queries[i * work.size + channel]), dots[i]);
      }
      LOCKSTEP_UNROLL
      for (int i = 0; i < kHeads; ++i) score += work.head_weights[head + i] * L::kLarger(dots[i], Floats{});
    }
    if constexpr (kHeads > 1) return add_heads<1>(work, keys, head, score);
    return score;
  }

  static void score(const PoolScoring& work, const float* keys, float* scores) {
    for (int64_t lane = 0; lane < work.lanes; lane += L::kCount) {
      L::store(scores + lane, add_heads(work, keys + lane, 0, Floats{}));
    }
  }
};

}  // namespace lockstep::cpu
