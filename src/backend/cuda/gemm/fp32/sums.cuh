// The steps of the FP32 row GEMM's order of sums. Spans and totals start from +0, so absent terms may be zeros.
#pragma once

#include "backend/cuda/gemm/fp32/arguments.h"
#include "backend/cuda/runtime/arithmetic.cuh"

namespace lockstep::cuda {

inline constexpr int kLaneStride = 4 * kFloatLanes;
inline constexpr int kLaneSteps = kFloatPartColumns / kLaneStride;

__device__ inline float add_products(float sum, float4 weights, float4 x) {
  return fmaf(weights.w, x.w, fmaf(weights.z, x.z, fmaf(weights.y, x.y, fmaf(weights.x, x.x, sum))));
}

// One lane's 32 columns of a split-K part.
struct LaneColumns {
  // `first` points to the lane's first column, and the row has `left` from there on.
  __device__ LaneColumns(const float* first, int left) {
#pragma unroll
    for (int step = 0; step < kLaneSteps; ++step) {
      steps[step] = step * kLaneStride < left ? load_four(first + step * kLaneStride) : float4{};
    }
  }

  float4 steps[kLaneSteps];
};

// Called by whole warps, in which each eight adjacent lanes share a split-K part.
__device__ inline float part_sum(const LaneColumns& weights, const LaneColumns& x) {
  float sum = 0;
#pragma unroll
  for (int step = 0; step < kLaneSteps; ++step) sum = add_products(sum, weights.steps[step], x.steps[step]);
  return warp_sum<1, kFloatLanes / 2>(sum);
}

// Adds up to kSpanParts of the `left` sums that lie `stride` apart.
__device__ inline float span_sum(const float* first, int stride, int left) {
  float terms[kSpanParts];
#pragma unroll
  for (int i = 0; i < kSpanParts; ++i) terms[i] = i < left ? first[i * stride] : 0.0F;
  float sum = 0;
#pragma unroll
  for (const float term : terms) sum += term;
  return sum;
}

}  // namespace lockstep::cuda
