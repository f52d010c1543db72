// Attention over a token's list of pools. A block takes up to 16 query heads of one token and KV head, as the A
// operand, and gathers a KV split of 64 keys at a time into shared memory. Its four warps share the keys for the
// scores, and then the columns for the values. Each split is a softmax of its own. They are merged first to last: by
// the block if it takes them all, and otherwise by a second kernel, with the same arithmetic.
#include "backend/cuda/indexed/arguments.h"
#include "backend/cuda/runtime/arithmetic.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kWarpKeys = kIndexedSplitKeys / kWarps;
constexpr int kSplitPools = kIndexedSplitKeys / kPoolTokens;

// The paddings keep rows in different banks.
template <int kSize>
struct SplitShared {
  static constexpr int kStride = kSize + 8;
  Bf16 keys[kIndexedSplitKeys][kStride];
  Bf16 values[kIndexedSplitKeys][kStride];
  float scores[kIndexedTileHeads][kIndexedSplitKeys + 8];
};

// One head's softmax so far.
struct Merged {
  float base = -INFINITY;
  float total = 0;
  float keep = 0;
  float take = 0;

  __device__ void begin_split(float split_base, float split_total) {
    const float larger = fmaxf(base, split_base);
    keep = fast_exp2(base - larger);
    take = fast_exp2(split_base - larger);
    base = larger;
    total = with(total, split_total);
  }
  __device__ float with(float sum, float of_split) const { return fmaf(of_split, take, sum * keep); }
};

__device__ void store_pair(const AttentionArgs& args, int head, int column, float2 sums, const Merged& merged) {
  const int size = args.shape.head_size;
  const float scale = fast_reciprocal(merged.total);
  sums = {sums.x * scale, sums.y * scale};
  if (args.shape.gated) {
    const Bf16* gates = args.projected_queries + int64_t{blockIdx.x} * args.query_stride + (2 * head + 1) * size;
    const uint32_t pair = *reinterpret_cast<const uint32_t*>(gates + column);
    sums = {sums.x * sigmoid(low_bf16(pair)), sums.y * sigmoid(high_bf16(pair))};
  }
  *reinterpret_cast<uint32_t*>(args.out + int64_t{blockIdx.x} * args.out_stride + head * size + column) =
      pack_bf16(sums.x, sums.y);
}

__device__ float* partial_of(const IndexedArgs& args, int head, int split) {
  const AttentionShape& shape = args.attention.shape;
  const int64_t row = (int64_t{blockIdx.x} * shape.heads + head) * most_indexed_splits(args.indexer.chosen) + split;
  return args.attention.partials + row * indexed_partial_floats(shape.head_size);
}

// The keys of one token and KV head.
template <int kSize>
class KeyList {
 public:
  __device__ KeyList(const IndexedArgs& args, int kv_head)
      : args_(args),
        place_(args.places[blockIdx.x]),
        first_(args.attention.layer + kv_head * kPageTokens * 4 * kSize) {}

  __device__ int keys() const { return indexed_keys(place_.position, args_.indexer.chosen); }

  // Lane l gets the split's pool l % 16, as page * kPagePools + place.
  __device__ int32_t entry(int split) const {
    const int pool = split * kSplitPools + threadIdx.x % kSplitPools;
    if (pool * kPoolTokens >= keys()) return 0;
    if (keys() <= place_.position) return args_.lists[int64_t{blockIdx.x} * list_words(args_.indexer.chosen) + pool];
    return args_.attention.pages[place_.first_page + pool / kPagePools] * kPagePools + pool % kPagePools;
  }

  // Starts to copy the warp's share of a split's keys or values. Those beyond the end become zeros.
  __device__ void gather(int split, int32_t entries, bool of_values, Bf16 (*tile)[SplitShared<kSize>::kStride]) const {
    constexpr int kRowUnits = kSize / 8;
    const int left = keys() - split * kIndexedSplitKeys;
    if (left > 0) {
#pragma unroll
      for (int i = 0; i < kWarpKeys * kRowUnits; i += 32) {
        const int key = threadIdx.x / 32 * kWarpKeys + (i + threadIdx.x % 32) / kRowUnits;
        const int column = (i + threadIdx.x % 32) % kRowUnits * 8;
        const uint32_t pool = __shfl_sync(kFullWarp, entries, key / kPoolTokens);
        const auto* page = reinterpret_cast<const Bf16*>(first_ + pool / kPagePools * args_.attention.entry_bytes);
        const int token = pool % kPagePools * kPoolTokens + key % kPoolTokens;
        async_copy(shared_address(&tile[key][column]), page + (2 * token + of_values) * kSize + column, key < left);
      }
    }
    commit_async_copies();
  }

 private:
  const IndexedArgs& args_;
  const RowPlace place_;
  const uint8_t* first_;
};

// A lane's two heads are lane / 4 and 8 more.
struct SplitWeights {
  uint32_t operands[kIndexedSplitKeys / 16][4];
  float bases[2];
  float totals[2];
};

template <int kSize>
__device__ void score(const uint32_t (&queries)[kSize / 16][4], float scale, int left, SplitShared<kSize>& shared) {
  const int lane = threadIdx.x % 32;
  const int first_key = threadIdx.x / 32 * kWarpKeys;
  const uint32_t keys =
      shared_address(&shared.keys[first_key][0] + tile_lane_offset(lane, SplitShared<kSize>::kStride));
  float scores[2][4] = {};
#pragma unroll
  for (int step = 0; step < kSize / 16; ++step) {
    uint32_t operand[4];
    load_matrices(operand, keys + 32 * step);
    mma_bf16(scores[0], queries[step], operand[0], operand[1]);
    mma_bf16(scores[1], queries[step], operand[2], operand[3]);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int key = first_key + i / 2 * 8 + lane % 4 * 2;
    const float* pair = &scores[i / 2][i % 2 * 2];
    *reinterpret_cast<float2*>(&shared.scores[i % 2 * 8 + lane / 4][key]) = {
        key < left ? pair[0] * scale : -INFINITY, key + 1 < left ? pair[1] * scale : -INFINITY};
  }
}

// Every warp does this for itself.
template <int kSize>
__device__ SplitWeights weigh(const SplitShared<kSize>& shared) {
  constexpr int kPairs = kIndexedSplitKeys / 8;
  const int lane = threadIdx.x % 32;
  SplitWeights weights;
#pragma unroll
  for (int lower = 0; lower < 2; ++lower) {
    float2 scores[kPairs];
    float base = -INFINITY;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      scores[i] = *reinterpret_cast<const float2*>(&shared.scores[8 * lower + lane / 4][8 * i + lane % 4 * 2]);
      base = fmaxf(base, fmaxf(scores[i].x, scores[i].y));
    }
    base = warp_max<2>(base);
    float total = 0;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const float2 pair = {fast_exp2(scores[i].x - base), fast_exp2(scores[i].y - base)};
      total += pair.x + pair.y;
      weights.operands[i / 2][i % 2 * 2 + lower] = pack_bf16(pair.x, pair.y);
    }
    weights.bases[lower] = base;
    weights.totals[lower] = warp_sum<1, 2>(total);
  }
  return weights;
}

template <int kSize>
__device__ void add_values(const SplitWeights& weights, const SplitShared<kSize>& shared,
                           float (&sums)[kSize / 32][4]) {
  const int lane = threadIdx.x % 32;
  const int column = threadIdx.x / 32 * (kSize / kWarps) + lane / 16 * 8;
#pragma unroll
  for (int step = 0; step < kIndexedSplitKeys / 16; ++step) {
#pragma unroll
    for (int tile = 0; tile < kSize / 32; tile += 2) {
      uint32_t operand[4];
      load_matrices_transposed(operand, shared_address(&shared.values[16 * step + lane % 16][column + 8 * tile]));
      mma_bf16(sums[tile], weights.operands[step], operand[0], operand[1]);
      mma_bf16(sums[tile + 1], weights.operands[step], operand[2], operand[3]);
    }
  }
}

template <int kSize>
__global__ void __launch_bounds__(32 * kWarps) indexed_attention(const __grid_constant__ IndexedArgs args) {
  constexpr int kTiles = kSize / 32;
  extern __shared__ __align__(16) uint8_t bytes[];
  auto& shared = *reinterpret_cast<SplitShared<kSize>*>(bytes);
  const AttentionShape& shape = args.attention.shape;
  const int lane = threadIdx.x % 32;
  const int group = shape.heads / shape.kv_heads;
  const int tile = blockIdx.y / args.split_blocks;
  const int kv_head = tile % shape.kv_heads;
  const int first_head = kv_head * group + tile / shape.kv_heads * kIndexedTileHeads + lane / 4;
  const auto has_head = [&](int lower) { return first_head + 8 * lower < (kv_head + 1) * group; };
  const int first_column = threadIdx.x / 32 * (kSize / kWarps) + lane % 4 * 2;
  const KeyList<kSize> list(args, kv_head);
  int split = blockIdx.y % args.split_blocks;
  wait_then_allow_next(args.stamp);
  if (split * kIndexedSplitKeys >= list.keys()) return;

  int32_t entries = list.entry(split);
  list.gather(split, entries, false, shared.keys);
  list.gather(split, entries, true, shared.values);
  uint32_t queries[kSize / 16][4];
  const Bf16* own =
      args.attention.queries + int64_t{blockIdx.x} * args.rotated_stride + first_head * kSize + lane % 4 * 2;
#pragma unroll
  for (int i = 0; i < kSize / 4; ++i) {
    queries[i / 4][i % 4] =
        has_head(i % 2) ? *reinterpret_cast<const uint32_t*>(own + i % 2 * 8 * kSize + i / 2 * 8) : 0;
  }
  Merged merged[2];
  float results[kTiles][4] = {};
  for (; split * kIndexedSplitKeys < list.keys(); split += args.split_blocks) {
    const int next = split + args.split_blocks;
    entries = list.entry(next);
    wait_for_async_copies<1>();
    __syncthreads();
    score(queries, shape.score_scale * kLog2E, list.keys() - split * kIndexedSplitKeys, shared);
    __syncthreads();
    list.gather(next, entries, false, shared.keys);
    const SplitWeights weights = weigh(shared);
    wait_for_async_copies<1>();
    __syncthreads();
    float sums[kTiles][4] = {};
    add_values(weights, shared, sums);
    __syncthreads();
    list.gather(next, entries, true, shared.values);
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      if (args.split_blocks == 1) {
        merged[lower].begin_split(weights.bases[lower], weights.totals[lower]);
#pragma unroll
        for (int i = 0; i < 2 * kTiles; ++i) {
          float& result = results[i / 2][2 * lower + i % 2];
          result = merged[lower].with(result, sums[i / 2][2 * lower + i % 2]);
        }
      } else if (has_head(lower)) {
        float* partial = partial_of(args, first_head + 8 * lower, split);
#pragma unroll
        for (int i = 0; i < kTiles; ++i) {
          *reinterpret_cast<float2*>(partial + first_column + 8 * i) = {sums[i][2 * lower], sums[i][2 * lower + 1]};
        }
        if (first_column == 0)
          *reinterpret_cast<float2*>(partial + kSize) = {weights.bases[lower], weights.totals[lower]};
      }
    }
  }
#pragma unroll
  for (int i = 0; i < 2 * kTiles; ++i) {
    const int lower = i % 2;
    if (args.split_blocks > 1 || !has_head(lower)) continue;
    store_pair(args.attention, first_head + 8 * lower, first_column + i / 2 * 8,
               {results[i / 2][2 * lower], results[i / 2][2 * lower + 1]}, merged[lower]);
  }
}

// A thread for each pair of columns. Left to itself, ptxas would save registers by waiting for each load in turn.
__global__ void __maxnreg__(128) indexed_reduce(const __grid_constant__ IndexedArgs args) {
  constexpr int kBatch = 17;  // the usual 33 splits wait for memory twice
  const int size = args.attention.shape.head_size;
  const int splits = ceil_div(indexed_keys(args.places[blockIdx.x].position, args.indexer.chosen), kIndexedSplitKeys);
  const auto* partials = reinterpret_cast<const float2*>(partial_of(args, blockIdx.y, 0));
  wait_then_allow_next(args.stamp);
  Merged merged;
  float2 result = {};
  for (int first = 0; first < splits; first += kBatch) {
    float2 sums[kBatch];
    float2 terms[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float2* partial = partials + min(first + i, splits - 1) * (indexed_partial_floats(size) / 2);
      sums[i] = __ldcg(partial + threadIdx.x);
      terms[i] = __ldcg(partial + size / 2);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      // No branch, so that the loads cannot sink behind one. A split of nothing changes no bit.
      const bool exists = first + i < splits;
      merged.begin_split(exists ? terms[i].x : -INFINITY, exists ? terms[i].y : 0);
      result = {merged.with(result.x, exists ? sums[i].x : -0.0F), merged.with(result.y, exists ? sums[i].y : -0.0F)};
    }
  }
  store_pair(args.attention, blockIdx.y, 2 * threadIdx.x, result, merged);
}

template <int kSize>
KernelShape<IndexedArgs> attention_shape() {
  return {indexed_attention<kSize>, 32 * kWarps, sizeof(SplitShared<kSize>)};
}

}  // namespace

KernelShape<IndexedArgs> indexed_attention_kernel(int head_size) {
  return head_size == 64 ? attention_shape<64>() : head_size == 128 ? attention_shape<128>() : attention_shape<256>();
}

KernelShape<IndexedArgs> indexed_reduce_kernel(int head_size) { return {indexed_reduce, head_size / 2}; }

}  // namespace lockstep::cuda
