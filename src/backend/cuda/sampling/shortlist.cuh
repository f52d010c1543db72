// Top-k for a small k, without the three passes of a radix select. The k-th best of the warps' maxima is a lower bound
// on the k-th best token. The few tokens that reach it go to a list in block 0, which applies top-k and top-p to them.
#pragma once

#include "backend/cuda/runtime/arithmetic.cuh"
#include "backend/cuda/sampling/arguments.h"
#include "backend/sampling/math.h"

namespace lockstep::cuda {

__device__ inline int team_warps() { return gridDim.x * kSampleThreads / 32; }

// A value and its token as one integer, [ordered value | ~token], which orders by value and then by lower id.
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

inline constexpr int kMaxShortlistTopK = kSampleBlocks * kSampleThreads / 32 / 2;

// Called by a whole block. Returns the k-th largest rank, or 0 if too few warps have a token. `result` is the
// block's own, and starts as 0.
__device__ inline uint64_t kth_largest_of_warps(const uint64_t* warp_ranks, int k, uint64_t& result) {
  const int sharers = kSampleThreads / team_warps();
  const uint64_t own = warp_ranks[threadIdx.x / sharers];
  int larger = 0;
#pragma unroll 8
  for (int i = threadIdx.x % sharers; i < team_warps(); i += sharers) larger += warp_ranks[i] > own ? 1 : 0;
  for (int bit = 1; bit < sharers; bit *= 2) larger += __shfl_xor_sync(kFullWarp, larger, bit);
  if (larger == k - 1 && own != 0 && threadIdx.x % sharers == 0) result = own;
  __syncthreads();
  return result;
}

// Its functions are called by whole blocks.
struct Shortlist {
  static constexpr int kCapacity = kSampleThreads;

  struct Entry {
    TokenId token;
    float gap;
  };

  __device__ void clear() {
    count = 0;
    bound = 0;
    limits[0] = limits[1] = UINT32_MAX;
  }

  // Called by any thread of the team.
  __device__ void add(Entry entry) {
    const int index = atomicAdd(&count, 1);
    if (index < kCapacity) entries[index] = entry;
  }

  // The largest key that top-k and then top-p keep.
  __device__ uint32_t key_limit(int top_k, float top_p) {
    const bool live = threadIdx.x < count;
    const uint32_t key = live ? sampling::gap_key(entries[threadIdx.x].gap) : 0;
    if (live) masses[threadIdx.x] = sampling::mass(entries[threadIdx.x].gap);
    int reached = 0;
    for (int i = 0; live && i < count; ++i) reached += sampling::gap_key(entries[i].gap) <= key ? 1 : 0;
    if (live && reached >= min(count, top_k)) atomicMin(&limits[0], key);
    __syncthreads();
    if (!(top_p < 1)) return limits[0];
    uint64_t total = 0;
    uint64_t through_own = 0;
    for (int i = 0; live && i < count; ++i) {
      const uint32_t other = sampling::gap_key(entries[i].gap);
      total += other <= limits[0] ? masses[i] : 0;
      through_own += other <= key ? masses[i] : 0;
    }
    if (live && key <= limits[0] && through_own >= sampling::top_p_target(top_p, total)) atomicMin(&limits[1], key);
    __syncthreads();
    return limits[1];
  }

  uint64_t bound;
  int count;
  uint32_t limits[2];
  Entry entries[kCapacity];
  uint64_t masses[kCapacity];
};

}  // namespace lockstep::cuda
