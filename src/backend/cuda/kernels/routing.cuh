// How a warp chooses a token's experts. Kernels for few tokens repeat this, which is quicker than a launch of its own.
#pragma once

#include "backend/cuda/kernels/arithmetic.cuh"
#include "backend/cuda/kernels/expert_arguments.h"
#include "backend/cuda/kernels/ordered_bits.cuh"

namespace lockstep::cuda {

// Orders as the score's leading 23 bits do, then by lower index. It is never 0, which pads a list.
__device__ inline uint32_t routing_key(float score, int expert) {
  return max(ordered_bits(score) | (kMaxExperts - 1), 2U * kMaxExperts - 1) - expert;
}

template <int kPerLane>
__device__ int choose_among(const float* logits, const float* bias, int experts, int rounds, int lane) {
  float scores[kPerLane];
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) scores[i] = __ldcg(logits + min(32 * i + lane, experts - 1));
  if (bias != nullptr) {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) scores[i] = sigmoid(scores[i]) + bias[min(32 * i + lane, experts - 1)];
  }
  uint32_t keys[kPerLane];
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) keys[i] = 32 * i + lane < experts ? routing_key(scores[i], 32 * i + lane) : 0;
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
  if (experts <= 128) return choose_among<4>(row, logits.bias, experts, rounds, lane);
  if (experts <= 256) return choose_among<8>(row, logits.bias, experts, rounds, lane);
  return choose_among<kMaxExperts / 32>(row, logits.bias, experts, rounds, lane);
}

// The weight of the lane's expert, and in lane `active` that of the shared one.
__device__ inline float weigh_experts(const RouterLogits& logits, int token, int expert, int lane) {
  const ExpertShape& shape = logits.shape;
  const float* row = logits.values + int64_t{token} * logits.stride;
  const bool is_shared_gate = lane == shape.active && shape.shared_width > 0 && shape.shared_gated;
  const float logit = __ldcg(row + (is_shared_gate ? shape.experts : expert));
  const bool is_softmax = shape.scoring == Scoring::kSoftmax;
  const float largest = __shfl_sync(kFullWarp, logit, 0);
  const float score = is_softmax ? fast_exp(logit - largest) : sigmoid(logit);
  float scores = lane < shape.active ? score : 0.0F;
  if (is_softmax && !shape.renormalize) {
    scores = 0;
    for (int other = lane; other < shape.experts; other += 32) scores += fast_exp(__ldcg(row + other) - largest);
  }
  const float total = is_softmax || shape.renormalize ? warp_sum(scores) + 1e-20F : 1.0F;
  if (lane == shape.active) return is_shared_gate ? sigmoid(logit) : 1.0F;
  return score * fast_reciprocal(total) * shape.routed_scale;
}

}  // namespace lockstep::cuda
