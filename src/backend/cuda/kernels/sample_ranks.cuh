// A token and its value as one number, which reductions across a cluster compare.
#pragma once

#include "backend/cuda/kernels/ptx.cuh"
#include "backend/cuda/kernels/sample_arguments.h"
#include "backend/sampling/math.h"

namespace lockstep::cuda {

inline constexpr int kSampleThreads = 1024;
inline constexpr int kSampleClusterWarps = kSampleBlocks * kSampleThreads / 32;

// Orders by value, then by lower id.
__device__ inline uint64_t ranked(float value, TokenId token) {
  const uint32_t bits = __float_as_uint(value + 0.0F);
  return uint64_t{bits >> 31 != 0 ? ~bits : bits | 0x80000000} << 32 | ~static_cast<uint32_t>(token);
}
__device__ inline TokenId token_of(uint64_t rank) { return static_cast<TokenId>(~static_cast<uint32_t>(rank)); }
__device__ inline float value_of(uint64_t rank) {
  const auto bits = static_cast<uint32_t>(rank >> 32);
  return __uint_as_float(bits >> 31 != 0 ? bits & 0x7fffffff : ~bits);
}

struct Larger {
  __device__ uint64_t operator()(uint64_t a, uint64_t b) const { return a > b ? a : b; }
};
struct Sum {
  __device__ uint64_t operator()(uint64_t a, uint64_t b) const { return a + b; }
};

}  // namespace lockstep::cuda
