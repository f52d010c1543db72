// The scores of indexed GQA's indexer, as sortable integers. A warp holds the keys of a page's 16 pools as the A
// operand, and scores them against each of the item's tokens in turn. A lane adds relu(query . key) over its two of
// every eight heads, in order, and four lanes are then added pairwise.
#include "backend/cuda/indexed/arguments.h"
#include "backend/cuda/runtime/arithmetic.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kThreads = kIndexPassPools / kPagePools * 32;

// Keys and queries take their columns in the same order, in which a lane's share of two k16 steps is 16 adjacent bytes.
template <int kSize>
__global__ void __launch_bounds__(kThreads, 1) indexed_scores(const __grid_constant__ IndexedArgs args) {
  constexpr int kUnits = kSize / 32;
  allow_next_kernel();
  const IndexItem item = args.index_items[blockIdx.x];
  if (item.tokens == 0) return;
  const AttentionArgs& attention = args.attention;
  const int lane = threadIdx.x % 32;
  const int own_unit = lane / 4 * (kSize / 8) + lane % 4;
  const Bf16* first_queries = attention.queries + int64_t{item.first_row} * args.rotated_stride +
                              attention.shape.heads * attention.shape.head_size;
  wait_for_previous_kernel(args.stamp);

  for (int first = item.first_pool + threadIdx.x / 32 * kPagePools; first < item.end_pool; first += kIndexPassPools) {
    const uint8_t* page =
        attention.layer + attention.pages[item.first_page + first / kPagePools] * attention.entry_bytes;
    const auto* stored = reinterpret_cast<const uint4*>(page + args.pools_offset) + own_unit;
    uint4 upper[kUnits];
    uint4 lower[kUnits];
#pragma unroll
    for (int i = 0; i < kUnits; ++i) {
      upper[i] = __ldcg(stored + 4 * i);
      lower[i] = __ldcg(stored + 8 * (kSize / 8) + 4 * i);
    }
    for (int token = 0; token < item.tokens; ++token) {
      float sums[2] = {};
      for (int head = 0; head < args.indexer.heads; head += kIndexHeadGroup) {
        const auto* queries =
            reinterpret_cast<const uint4*>(first_queries + token * args.rotated_stride + head * kSize) + own_unit;
        float products[4] = {};
#pragma unroll
        for (int i = 0; i < kUnits; ++i) {
          const uint4 query = head + lane / 4 < args.indexer.heads ? queries[4 * i] : uint4{};
          mma_bf16(products, {upper[i].x, lower[i].x, upper[i].y, lower[i].y}, query.x, query.y);
          mma_bf16(products, {upper[i].z, lower[i].z, upper[i].w, lower[i].w}, query.z, query.w);
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) sums[i / 2] += fmaxf(products[i], 0);
      }
      const float of_upper = warp_sum<1, 2>(sums[0]);
      const float of_lower = warp_sum<1, 2>(sums[1]);
      if (lane % 4 >= 2) continue;
      const int pool = first + lane % 4 * 8 + lane / 4;
      // Rank 0, which no score has, marks a pool that is not complete.
      const bool is_complete = pool < (item.position + token + 1) / kPoolTokens;
      args.ranks[item.first_score + token * item.score_stride + pool] =
          is_complete ? ordered_bits(lane % 4 == 0 ? of_upper : of_lower) : 0;
    }
  }
}

}  // namespace

KernelShape<IndexedArgs> indexed_scores_kernel(int index_size) {
  return {index_size == 64    ? indexed_scores<64>
          : index_size == 128 ? indexed_scores<128>
                              : indexed_scores<256>,
          kThreads};
}

}  // namespace lockstep::cuda
