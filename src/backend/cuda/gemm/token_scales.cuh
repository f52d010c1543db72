// RMSNorm's scales for the decode kernels, which cannot afford a trip to L2 for each load or each token.
#pragma once

#include "backend/cuda/runtime/arithmetic.cuh"

namespace lockstep::cuda {

inline constexpr int kScaleLanes = 8;

// The bits of token_scale. It is called by a whole warp, in which each kScaleLanes lanes may have a token of their own.
// A lane stands for four lanes of inverse_rms_of_groups.
__device__ inline float token_scale_by_eight(const TokenScales& scales, int token) {
  constexpr int kAtOnce = 8;
  if (scales.square_sums == nullptr) return scales.ready != nullptr ? scales.ready[token] : 1.0F;
  const float* sums = scales.square_sums + token * scales.groups;
  float4 total = {};
#pragma unroll 1
  for (int first = threadIdx.x % kScaleLanes * 4; first < scales.groups; first += 32 * kAtOnce) {
    float4 fours[kAtOnce] = {};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + 32 * i < scales.groups) fours[i] = load_four(sums + first + 32 * i);
    }
#pragma unroll
    for (const float4& four : fours) total = total + four;
  }
  const float sum = warp_sum<1, kScaleLanes / 2>((total.x + total.y) + (total.z + total.w));
  return inverse_rms(sum, scales.groups * kNormGroup, scales.epsilon);
}

}  // namespace lockstep::cuda
