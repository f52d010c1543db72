// Writes the residual and its normalised rows, in the order of summation of normalize.cu.
#pragma once

#include "backend/cuda/residual/branch_arguments.h"
#include "backend/cuda/runtime/arithmetic.cuh"

namespace lockstep::cuda {

// To global memory. The compiler would split some plain stores into four.
__device__ inline void store_floats(float* to, float4 x) { __stwb(reinterpret_cast<float4*>(to), x); }

__device__ inline float4 add_scaled(float4 sum, float factor, float4 x) {
  return {fmaf(factor, x.x, sum.x), fmaf(factor, x.y, sum.y), fmaf(factor, x.z, sum.z), fmaf(factor, x.w, sum.w)};
}

// Whole warps go round a row together, for the shuffles.
__device__ inline bool warp_has_columns(int column, int width) { return column < round_up(width, 128); }

__device__ inline float4 load_within(const float* row, int column, int width) {
  return column < width ? load_four(row + column) : float4{};
}

__device__ inline float* group_sums_of(const ResidualTarget& target, int token, float* shared) {
  return target.square_sums != nullptr ? target.square_sums + token * (target.width / kNormGroup) : shared;
}

// Called by whole warps.
__device__ inline void store_residual(const ResidualTarget& target, int token, int column, float4 x, float4 norm_weight,
                                      float* group_sums) {
  const float squares = warp_sum<1, 2>(sum_of_squares(x));
  if (column >= target.width) return;
  const int64_t at = int64_t{token} * target.width + column;
  store_floats(target.residual + at, x);
  store_four(target.normalized + at, x * norm_weight);
  if (column % kNormGroup == 0) group_sums[column / kNormGroup] = squares;
}

// Called by the block's first kResidualThreads, when they have stored a whole row.
__device__ inline void store_scale(const ResidualTarget& target, int token, const float* group_sums) {
  sync_threads(1, kResidualThreads);
  if (threadIdx.x >= 32) return;
  const float scale = inverse_rms_of_groups(group_sums, target.width / kNormGroup, target.norm.epsilon, threadIdx.x);
  if (threadIdx.x == 0) target.scales[token] = scale;
}

}  // namespace lockstep::cuda
