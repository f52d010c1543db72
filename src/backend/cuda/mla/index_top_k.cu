// The indexer's exact top-k, by radix select. A block takes one token. Three histograms, of 11, 11 and 10 bits, find
// the lowest chosen rank. Every pool above it is then listed, with the earliest of those that equal it, in order of
// position. All of it is integer arithmetic.
#include "backend/cuda/mla/arguments.h"
#include "backend/cuda/runtime/ptx.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kThreads = 1024;
constexpr int kBins = 2 * kThreads;
constexpr int kDigits = 3;
constexpr int kWarpStep = 4 * 32;

struct Threshold {
  uint32_t rank;
  int wanted;  // of the pools that match its digits so far
};

struct ChoiceShared {
  alignas(8) int bins[kDigits][kBins];
  int warp_counts[2][kThreads / 32];
  Threshold threshold;
};

__device__ int sum_up_to_lane(int count) {
#pragma unroll
  for (int reach = 1; reach < 32; reach *= 2) {
    const int earlier = __shfl_up_sync(kFullWarp, count, reach);
    if (threadIdx.x % 32 >= reach) count += earlier;
  }
  return count;
}

__device__ int sum_of_earlier_warps(const int* warp_counts) {
  return __reduce_add_sync(kFullWarp, threadIdx.x % 32 < threadIdx.x / 32 ? warp_counts[threadIdx.x % 32] : 0);
}

// The consecutive pools that one warp looks after.
class WarpPools {
 public:
  __device__ WarpPools(const uint32_t* ranks, int pools)
      : ranks_(ranks), first_(threadIdx.x / 32 * share_of(pools)), end_(min(pools, first_ + share_of(pools))) {}

  // The whole warp calls `visit(pool, ranks)` with four pools in each lane. Those beyond the end have rank 0.
  template <class Visit>
  __device__ void each(Visit visit) const {
    constexpr int kBatch = 4;
    const int own = threadIdx.x % 32 * 4;
#pragma unroll 1
    for (int first = first_; first < end_; first += kBatch * kWarpStep) {
      uint4 fours[kBatch];
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        const int pool = first + b * kWarpStep + own;
        fours[b] = pool < end_ ? *reinterpret_cast<const uint4*>(ranks_ + pool) : uint4{};
      }
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        if (first + b * kWarpStep >= end_) break;
        const uint32_t ranks[4] = {fours[b].x, fours[b].y, fours[b].z, fours[b].w};
        visit(first + b * kWarpStep + own, ranks);
      }
    }
  }

 private:
  __device__ static int share_of(int pools) { return round_up(ceil_div(pools, kThreads / 32), kWarpStep); }

  const uint32_t* ranks_;
  const int first_;
  const int end_;
};

// Thread t looks at the t-th highest pair of bins.
__device__ Threshold settle_digit(Threshold threshold, const int* bins, int shift, ChoiceShared& shared) {
  const int low_bin = kBins - 2 - 2 * threadIdx.x;
  const int2 counts = *reinterpret_cast<const int2*>(bins + low_bin);
  const int through = sum_up_to_lane(counts.x + counts.y);
  if (threadIdx.x % 32 == 31) shared.warp_counts[0][threadIdx.x / 32] = through;
  __syncthreads();
  const int left = threshold.wanted - (sum_of_earlier_warps(shared.warp_counts[0]) + through - counts.x - counts.y);
  if (left > 0 && left <= counts.x + counts.y) {
    const bool is_high = left <= counts.y;
    shared.threshold = {threshold.rank | static_cast<uint32_t>(low_bin + (is_high ? 1 : 0)) << shift,
                        is_high ? left : left - counts.y};
  }
  __syncthreads();
  return shared.threshold;
}

__device__ Threshold find_threshold(const WarpPools& pools, int chosen, ChoiceShared& shared) {
  Threshold threshold = {0, chosen};
  uint32_t known = 0;
#pragma unroll 1
  for (int digit = 0; digit < kDigits; ++digit) {
    const int shift = max(21 - 11 * digit, 0);
    pools.each([&](int /*pool*/, const uint32_t(&ranks)[4]) {
#pragma unroll
      for (const uint32_t rank : ranks) {
        if ((rank & known) == threshold.rank) atomicAdd(&shared.bins[digit][(rank >> shift) % kBins], 1);
      }
    });
    __syncthreads();
    threshold = settle_digit(threshold, shared.bins[digit], shift, shared);
    known = ~0U << shift;
  }
  return threshold;
}

// How many ranks lie above the threshold and how many on it.
__device__ int2 count_ranks(const uint32_t (&ranks)[4], uint32_t threshold) {
  int2 counts = {};
#pragma unroll
  for (const uint32_t rank : ranks) counts = {counts.x + (rank > threshold), counts.y + (rank == threshold)};
  return counts;
}

__device__ int2 count_before_warp(const WarpPools& pools, uint32_t threshold, ChoiceShared& shared) {
  int2 own = {};
  pools.each([&](int /*pool*/, const uint32_t(&ranks)[4]) {
    const int2 counts = count_ranks(ranks, threshold);
    own = {own.x + counts.x, own.y + counts.y};
  });
  shared.warp_counts[0][threadIdx.x / 32] = __reduce_add_sync(kFullWarp, own.x);
  shared.warp_counts[1][threadIdx.x / 32] = __reduce_add_sync(kFullWarp, own.y);
  __syncthreads();
  return {sum_of_earlier_warps(shared.warp_counts[0]), sum_of_earlier_warps(shared.warp_counts[1])};
}

__device__ int32_t entry_of(const int32_t* pages, int pool) {
  return pages[pool / kPagePools] * kPagePools + pool % kPagePools;
}

__device__ void write_list(const WarpPools& pools, Threshold threshold, int2 before, const int32_t* pages,
                           int32_t* list) {
  pools.each([&](int pool, const uint32_t(&ranks)[4]) {
    const int2 counts = count_ranks(ranks, threshold.rank);
    const int packed = counts.x | counts.y << 16;
    const int all = __reduce_add_sync(kFullWarp, packed);
    if (all == 0) return;
    const int first_entry = packed != 0 ? entry_of(pages, pool) : 0;
    const int earlier = sum_up_to_lane(packed) - packed;
    int above = before.x + (earlier & 0xffff);
    int equal = before.y + (earlier >> 16);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (ranks[i] > threshold.rank || (ranks[i] == threshold.rank && equal < threshold.wanted)) {
        list[above + min(equal, threshold.wanted)] = first_entry + i;
      }
      above += ranks[i] > threshold.rank;
      equal += ranks[i] == threshold.rank;
    }
    before = {before.x + (all & 0xffff), before.y + (all >> 16)};
  });
}

__global__ void __launch_bounds__(kThreads) index_top_k(const __grid_constant__ LatentArgs args) {
  __shared__ ChoiceShared shared;
  allow_next_kernel();
  const IndexChoice choice = args.choices[blockIdx.x];
  if (choice.tokens_seen == 0) return;
  const int chosen = args.shape.indexer.chosen;
  const int complete = choice.tokens_seen / kPoolTokens;
  const int32_t* pages = args.pages + choice.first_page;
  int32_t* list = args.lists + choice.row * list_words(chosen);
  const WarpPools pools(args.ranks + choice.first_score, complete);
  if (threadIdx.x * 8 * kPagePools < complete) prefetch_line(pages + threadIdx.x * 8);
  const int32_t last_entry = entry_of(pages, (choice.tokens_seen - 1) / kPoolTokens);
#pragma unroll
  for (auto& bins : shared.bins) reinterpret_cast<int2*>(bins)[threadIdx.x] = {};
  __syncthreads();
  wait_for_previous_kernel(args.stamp);

  if (threadIdx.x == 0) list[chosen] = last_entry;
  const Threshold threshold = find_threshold(pools, chosen, shared);
  write_list(pools, threshold, count_before_warp(pools, threshold.rank, shared), pages, list);
}

}  // namespace

KernelShape<LatentArgs> index_top_k_kernel() { return {index_top_k, kThreads}; }

}  // namespace lockstep::cuda
