// A token and its value as one number, which reductions across a cluster compare.
#pragma once

#include "backend/cuda/runtime/ordered_bits.cuh"
#include "backend/cuda/runtime/ptx.cuh"
#include "backend/cuda/sampling/arguments.h"
#include "backend/sampling/math.h"

namespace lockstep::cuda {

inline constexpr int kSampleThreads = 1024;
inline constexpr int kSampleClusterWarps = kSampleBlocks * kSampleThreads / 32;

// Orders by value, then by lower id.
__device__ inline uint64_t ranked(float value, TokenId token) {
  return uint64_t{ordered_bits(value)} << 32 | ~static_cast<uint32_t>(token);
}
__device__ inline TokenId token_of(uint64_t rank) { return static_cast<TokenId>(~static_cast<uint32_t>(rank)); }
__device__ inline float value_of(uint64_t rank) { return from_ordered_bits(static_cast<uint32_t>(rank >> 32)); }

struct Larger {
  __device__ uint64_t operator()(uint64_t a, uint64_t b) const { return a > b ? a : b; }
};
struct Sum {
  __device__ uint64_t operator()(uint64_t a, uint64_t b) const { return a + b; }
};

}  // namespace lockstep::cuda
