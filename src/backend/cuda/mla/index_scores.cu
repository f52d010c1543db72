// The indexer's scores, as sortable integers. A warp holds the keys of 32 pools as A operands, and scores them against
// each of the item's tokens in turn. A lane adds weight * relu(query . key) over its two of every eight heads, in
// order, and four lanes are then added pairwise. A block takes 256 pools in a pass.
#include "backend/cuda/mla/arguments.h"
#include "backend/cuda/runtime/arithmetic.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kThreads = kIndexPassPools / kIndexWarpPools * 32;
constexpr int kSteps = kIndexSize / 16;

// Heads are padded with zeros to whole groups, and tokens follow one another.
struct IndexShared {
  uint4 queries[kIndexTileHeads / kIndexHeadGroup][kSteps / 2][32];  // the B operands of two steps
  float weights[kIndexTileHeads];
};

using PoolKeys = uint32_t[2][kSteps][4];

// Larger for a larger score and never 0. Both zeros have one rank, and NaN has that of minus infinity.
__device__ uint32_t rank_of(float score) { return ordered_bits(fmaxf(score, -INFINITY)); }

__device__ void load_queries(const LatentArgs& args, const IndexItem& item, int groups, IndexShared& shared) {
  const LatentShape& shape = args.shape;
  const int lane = threadIdx.x % 32;
  const int first_column = shape.heads * (shape.key_size + shape.shared_size) + lane % 4 * 8;
  for (int slot = threadIdx.x / 32; slot < item.tokens * groups; slot += kThreads / 32) {
    const int row = item.first_row + slot / groups;
    const int head = slot % groups * kIndexHeadGroup + lane / 4;
    const bool is_live = head < shape.indexer.heads;
    const Bf16* from = args.queries[row] + first_column + (is_live ? head : 0) * kIndexSize;
#pragma unroll
    for (int pair = 0; pair < kSteps / 2; ++pair) {
      async_copy(shared_address(&shared.queries[slot][pair][lane]), from + 32 * pair, is_live);
    }
  }
  commit_async_copies();
  const int token = threadIdx.x / (groups * kIndexHeadGroup);
  const int head = threadIdx.x % (groups * kIndexHeadGroup);
  const int column = kLatentSize + shape.shared_size + 2 * kIndexSize + head;
  const bool is_live = token < item.tokens && head < shape.indexer.heads;
  shared.weights[threadIdx.x] = is_live ? widen(args.keys[item.first_row + token][column]) : 0;
  wait_for_async_copies();
  __syncthreads();
}

__device__ const uint4* page_keys(const LatentArgs& args, const IndexItem& item, int pool) {
  const int page = args.pages[item.first_page + min(pool, item.end_pool - 1) / kPagePools];
  return reinterpret_cast<const uint4*>(args.layer + page * args.page_bytes + pool_keys_offset(args.shape.shared_size));
}

__device__ void load_keys(const uint4* const (&pages)[2], PoolKeys& keys) {
#pragma unroll
  for (int i = 0; i < 2 * kSteps; ++i) {
    reinterpret_cast<uint4&>(keys[i / kSteps][i % kSteps]) =
        __ldcg(pages[i / kSteps] + i % kSteps * 32 + threadIdx.x % 32);
  }
}

// Returns the score of the warp's pool lane % 4 * 8 + lane / 4.
__device__ float score_token(const PoolKeys& keys, const IndexShared& shared, int first_slot, int groups) {
  const int lane = threadIdx.x % 32;
  float sums[4] = {};
#pragma unroll 2
  for (int slot = first_slot; slot < first_slot + groups; ++slot) {
    float products[2][4] = {};
#pragma unroll
    for (int pair = 0; pair < kSteps / 2; ++pair) {
      const uint4 query = shared.queries[slot][pair][lane];
#pragma unroll
      for (int page = 0; page < 2; ++page) {
        mma_bf16(products[page], keys[page][2 * pair], query.x, query.y);
        mma_bf16(products[page], keys[page][2 * pair + 1], query.z, query.w);
      }
    }
    const float2 weights = reinterpret_cast<const float2*>(shared.weights)[4 * slot + lane % 4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      sums[i] = fmaf(weights.x, fmaxf(products[i / 2][i % 2 * 2], 0), sums[i]);
      sums[i] = fmaf(weights.y, fmaxf(products[i / 2][i % 2 * 2 + 1], 0), sums[i]);
    }
  }
  // Four lanes add their four sums, each keeping half of them at each exchange.
  const auto exchange = [lane](float even, float odd, int bit) {
    return ((lane & bit) != 0 ? odd : even) + __shfl_xor_sync(kFullWarp, (lane & bit) != 0 ? even : odd, bit);
  };
  return exchange(exchange(sums[0], sums[1], 1), exchange(sums[2], sums[3], 1), 2);
}

__global__ void __launch_bounds__(kThreads, 2) index_scores(const __grid_constant__ LatentArgs args) {
  static_assert(kThreads == kIndexTileHeads);
  extern __shared__ __align__(16) uint8_t bytes[];
  auto& shared = *reinterpret_cast<IndexShared*>(bytes);
  allow_next_kernel();
  const IndexItem item = args.index_items[blockIdx.x];
  if (item.tokens == 0) return;
  const int lane = threadIdx.x % 32;
  const int groups = ceil_div(args.shape.indexer.heads, kIndexHeadGroup);
  int first = item.first_pool + threadIdx.x / 32 * kIndexWarpPools;
  const uint4* pages[2] = {page_keys(args, item, first), page_keys(args, item, first + kPagePools)};
  if (lane < 2 && first < item.end_pool) prefetch_to_l2(lane == 0 ? pages[0] : pages[1], kPoolKeysBytes);
  wait_for_previous_kernel(args.stamp);

  alignas(16) PoolKeys keys;
  load_keys(pages, keys);
  load_queries(args, item, groups, shared);
  while (first < item.end_pool) {
    const int pool = first + lane % 4 * 8 + lane / 4;
    first += kIndexPassPools;
    pages[0] = page_keys(args, item, first);
    pages[1] = page_keys(args, item, first + kPagePools);
#pragma unroll 1
    for (int token = 0; token < item.tokens; ++token) {
      const uint32_t rank = rank_of(score_token(keys, shared, token * groups, groups));
      const bool is_complete = pool < (item.position + token + 1) / kPoolTokens;
      args.ranks[item.first_score + token * item.score_stride + pool] = is_complete ? rank : 0;
    }
    if (first < item.end_pool) load_keys(pages, keys);
  }
}

}  // namespace

KernelShape<LatentArgs> index_scores_kernel() { return {index_scores, kThreads, sizeof(IndexShared)}; }

}  // namespace lockstep::cuda
