// How a warp chooses a token's experts. Kernels for few tokens repeat this, which is quicker than a launch of its own.
#pragma once

#include "backend/cuda/kernels/arithmetic.cuh"
#include "backend/cuda/kernels/expert_arguments.h"

namespace lockstep::cuda {

// Lane r holds choice r, and lane `active` the shared expert's weight.
struct LaneChoice {
  int expert = 0;
  float weight = 0;
};

// Orders as the logits do, and is never 0, which marks an expert that is taken or does not exist.
__device__ inline uint32_t routing_key(float logit) {
  const uint32_t bits = __float_as_uint(logit + 0.0F);
  return max(bits >> 31 != 0 ? ~bits : bits | 0x80000000, 1U);
}

__device__ inline float logit_of_key(uint32_t key) { return __uint_as_float(key >> 31 != 0 ? key & 0x7fffffff : ~key); }

template <int kPerLane>
__device__ LaneChoice choose_among(const float* logits, const ExpertShape& shape, int rounds, int lane) {
  float own[kPerLane];
  uint32_t keys[kPerLane];
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) own[i] = 32 * i + lane < shape.experts ? __ldcg(logits + 32 * i + lane) : -INFINITY;
  const float shared_logit = shape.shared_width > 0 ? __ldcg(logits + shape.experts) : 0.0F;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) keys[i] = 32 * i + lane < shape.experts ? routing_key(own[i]) : 0;

  LaneChoice choice;
  float logit = -INFINITY;
#pragma unroll 1
  for (int rank = 0; rank < rounds; ++rank) {
    uint32_t best = 0;
#pragma unroll
    for (const uint32_t key : keys) best = max(best, key);
    best = __reduce_max_sync(kFullWarp, best);
    int first = kMaxExperts;
#pragma unroll
    for (int i = kPerLane - 1; i >= 0; --i) first = keys[i] == best ? 32 * i : first;
    const int expert = __reduce_min_sync(kFullWarp, first + lane);
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) keys[i] = 32 * i == expert - lane ? 0 : keys[i];
    if (lane == rank) {
      choice.expert = expert;
      logit = logit_of_key(best);
    }
  }

  const float largest = __shfl_sync(kFullWarp, logit, 0);
  const float share = fast_exp(logit - largest);
  float all_shares = 0;
#pragma unroll
  for (const float value : own) all_shares += fast_exp(value - largest);
  const float total = warp_sum(shape.renormalize ? share : all_shares);
  choice.weight = lane == shape.active ? sigmoid(shared_logit) : share * fast_reciprocal(total);
  return choice;
}

// Makes the first `rounds` choices. The weights mean something only if that is all of them.
__device__ inline LaneChoice choose_experts(const RouterLogits& logits, int token, int rounds, int lane) {
  const float* row = logits.values + int64_t{token} * logits.stride;
  if (logits.shape.experts <= 128) return choose_among<4>(row, logits.shape, rounds, lane);
  if (logits.shape.experts <= 256) return choose_among<8>(row, logits.shape, rounds, lane);
  return choose_among<kMaxExperts / 32>(row, logits.shape, rounds, lane);
}

}  // namespace lockstep::cuda
