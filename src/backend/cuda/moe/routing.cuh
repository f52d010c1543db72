// How a warp chooses and weighs a token's experts, in decode and prefill alike.
#pragma once

#include "backend/cuda/moe/arguments.h"
#include "backend/cuda/runtime/arithmetic.cuh"

namespace lockstep::cuda {

// A larger key is a better expert, and ties go to the lower index. It is never 0, which pads a list.
//   bits 31-9: the leading bits of ordered_bits(score)     bits 8-0: 511 - expert
__device__ inline uint32_t routing_key(const Routing& routing, float logit, float bias, int expert) {
  const float score = routing.shape.scoring == Scoring::kSoftmax ? logit : sigmoid(logit) + bias;
  return max(ordered_bits(score) | (kMaxExperts - 1), 2U * kMaxExperts - 1) - expert;
}

template <int kFours, class FourKeys>
__device__ int choose_among(int rounds, int lane, FourKeys four_keys) {
  constexpr int kPerLane = 4 * kFours;
  alignas(16) uint32_t keys[kPerLane];
#pragma unroll
  for (int i = 0; i < kFours; ++i) *reinterpret_cast<uint4*>(keys + 4 * i) = four_keys(128 * i + 4 * lane);
  uint32_t best = 0;
  uint32_t own = 0;
#pragma unroll 1
  for (int rank = 0; rank < rounds; ++rank) {
    // Unsigned: keys below the last choice wrap round to large gaps, and those already taken give small ones.
    uint32_t gaps[2] = {};
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) gaps[i % 2] = max(gaps[i % 2], keys[i] - best);
    best += __reduce_max_sync(kFullWarp, max(gaps[0], gaps[1]));
    own = lane >= rank ? best : own;
  }
  return static_cast<int>(~own % kMaxExperts);
}

// Lane r gets choice r, and lanes from `rounds` on repeat the last. `four_keys(first)` gives the routing keys of four
// experts, and 0 from the last expert up to a multiple of 128.
template <class FourKeys>
__device__ int choose_experts(int experts, int rounds, int lane, FourKeys four_keys) {
  if (experts <= 128) return choose_among<1>(rounds, lane, four_keys);
  if (experts <= 256) return choose_among<2>(rounds, lane, four_keys);
  if (experts <= 384) return choose_among<3>(rounds, lane, four_keys);
  return choose_among<kMaxExperts / 128>(rounds, lane, four_keys);
}

// The weight of the lane's expert, and in lane `active` that of the shared one.
// `logits` are the experts', then the shared expert's if it is gated.
__device__ inline float weigh_experts(const ExpertShape& shape, const float* logits, int expert, int lane) {
  const bool is_shared_gate = lane == shape.active && shape.shared_width > 0 && shape.shared_gated;
  const float logit = logits[is_shared_gate ? shape.experts : expert];
  const bool is_softmax = shape.scoring == Scoring::kSoftmax;
  const float largest = __shfl_sync(kFullWarp, logit, 0);
  const float score = is_softmax ? fast_exp(logit - largest) : sigmoid(logit);
  float scores = lane < shape.active ? score : 0.0F;
  if (is_softmax && !shape.renormalize) {
    scores = 0;
#pragma unroll 1
    for (int other = lane; other < shape.experts; other += 32) scores += fast_exp(logits[other] - largest);
  }
  const float total = is_softmax || shape.renormalize ? warp_sum(scores) + 1e-20F : 1.0F;
  if (lane == shape.active) return is_shared_gate ? sigmoid(logit) : 1.0F;
  return score * fast_reciprocal(total) * shape.routed_scale;
}

}  // namespace lockstep::cuda
