// How a warp chooses a token's experts. Kernels for few tokens repeat this, which is quicker than a launch of its own.
#pragma once

#include "backend/cuda/kernels/arithmetic.cuh"
#include "backend/cuda/kernels/expert_arguments.h"

namespace lockstep::cuda {

// Orders as the logit's leading 23 bits do, then by lower index. It is never 0, which pads a list.
__device__ inline uint32_t routing_key(float logit, int expert) {
  const uint32_t bits = __float_as_uint(logit + 0.0F);
  return max((bits >> 31 != 0 ? ~bits : bits | 0x80000000) | (kMaxExperts - 1), 2U * kMaxExperts - 1) - expert;
}

template <int kPerLane>
__device__ int choose_among(const float* logits, int experts, int rounds, int lane) {
  uint32_t keys[kPerLane];
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const int expert = 32 * i + lane;
    const uint32_t key = routing_key(__ldcg(logits + min(expert, experts - 1)), expert);
    keys[i] = expert < experts ? key : 0;
  }
  uint32_t best = 0;
  uint32_t own = 0;
#pragma unroll 1
  for (int rank = 0; rank < rounds; ++rank) {
    // Keys below the last choice wrap around, and so come out ahead of those already taken.
    uint32_t gaps[2] = {};
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) gaps[i % 2] = max(gaps[i % 2], keys[i] - best);
    best += __reduce_max_sync(kFullWarp, max(gaps[0], gaps[1]));
    own = lane >= rank ? best : own;
  }
  return static_cast<int>(~own % kMaxExperts);
}

// Lane r gets choice r. Lanes from `rounds` on repeat the last.
__device__ inline int choose_experts(const RouterLogits& logits, int token, int rounds, int lane) {
  const float* row = logits.values + int64_t{token} * logits.stride;
  const int experts = logits.shape.experts;
  if (experts <= 128) return choose_among<4>(row, experts, rounds, lane);
  if (experts <= 256) return choose_among<8>(row, experts, rounds, lane);
  return choose_among<kMaxExperts / 32>(row, experts, rounds, lane);
}

// The weight of the lane's expert, and in lane `active` that of the shared one.
__device__ inline float weigh_experts(const RouterLogits& logits, int token, int expert, int lane) {
  const ExpertShape& shape = logits.shape;
  const float* row = logits.values + int64_t{token} * logits.stride;
  const float logit = __ldcg(row + (lane == shape.active && shape.shared_width > 0 ? shape.experts : expert));
  const float largest = __shfl_sync(kFullWarp, logit, 0);
  const float share = lane < shape.active ? fast_exp(logit - largest) : 0.0F;
  float shares = share;
  if (!shape.renormalize) {
    shares = 0;
    for (int other = lane; other < shape.experts; other += 32) shares += fast_exp(__ldcg(row + other) - largest);
  }
  const float weight = share * fast_reciprocal(warp_sum(shares));
  return lane == shape.active ? sigmoid(logit) : weight;
}

}  // namespace lockstep::cuda
