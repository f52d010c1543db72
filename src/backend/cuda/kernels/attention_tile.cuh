// What every attention kernel does with its tile of query rows, apart from the two products.
#pragma once

#include "backend/cuda/kernels/attention_inputs.cuh"
#include "backend/cuda/kernels/attention_sums.cuh"

namespace lockstep::cuda {

// Turns a tile of the 8-bit cache into BF16.
template <int kSize>
__device__ void widen_tile(const uint8_t* from, uint8_t* to, int thread, int threads) {
#pragma unroll 4
  for (int unit = thread; unit < kPageTokens * kSize / 8; unit += threads) {
    const uint2 codes = __ldcg(reinterpret_cast<const uint2*>(from) + unit);
    const float step = __ldcg(reinterpret_cast<const float*>(from + kPageTokens * kSize) + unit / 8 % kPageTokens);
    const auto pair = [step](uint32_t bytes) {
      return pack_bf16(static_cast<int8_t>(bytes) * step, static_cast<int8_t>(bytes >> 8) * step);
    };
    reinterpret_cast<uint4*>(to)[unit] = {pair(codes.x), pair(codes.x >> 16), pair(codes.y), pair(codes.y >> 16)};
  }
}

// A block's item, as one warp sees it: 16 rows from `first_row`, and value columns from `first_column`.
template <int kSize>
class AttentionTile {
 public:
  __device__ AttentionTile(const AttentionArgs& args, int first_row, int first_column)
      : args(args),
        item(args.items[blockIdx.x / args.shape.kv_heads]),
        kv_head(blockIdx.x % args.shape.kv_heads),
        group(args.shape.heads / args.shape.kv_heads),
        first_row(first_row),
        first_column(first_column) {}

  __device__ int live_rows() const { return item.tokens * group; }
  __device__ int head_of(int row) const { return kv_head * group + row % group; }
  __device__ int page_of(int key) const { return args.pages[item.first_page + key / kPageTokens]; }
  __device__ int key_value_tiles() const { return 2 * ceil_div(item.end_key - item.first_key, kPageTokens); }
  __device__ const uint8_t* key_value_tile(int index) const {
    return key_tile(args, page_of(item.first_key + index / 2 * kPageTokens), kv_head) +
           index % 2 * kv_tile_bytes(kSize, args.kv_type);
  }

  // A long run's rotated queries wait where its results will go.
  __device__ void request_queries(uint8_t* to, int tile_rows, int first, int rows, int thread, int threads) const {
    for (int i = thread; i < rows * kSize / 8; i += threads) {
      const int row = first + i / (kSize / 8);
      const int unit = i % (kSize / 8);
      async_copy(shared_address(to) + tile_offset(tile_rows, row, unit),
                 result_of(min(row, live_rows() - 1)) + 8 * unit, row < live_rows());
    }
  }

  // `add_block(key)` adds 64 keys to `sums`.
  template <int kFragments, class AddBlock>
  __device__ void walk_segments(AttentionSums<kFragments>& sums, AddBlock add_block) const {
    float4 weighted_totals[kFragments];
    AttentionTotals<kFragments> totals(weighted_totals);
#pragma unroll 1
    for (int key = item.first_key;;) {
      const bool first = key == item.first_key;
      sums.clear();
#pragma unroll 1
      for (const int end = min(segment_end(key), item.end_key); key < end; key += kPageTokens) add_block(key);
      sums.end_segment();
      if (!first) totals.fold_into(sums);
      if (key >= item.end_key) return;
      totals.keep(sums);
    }
  }

  __device__ void scale_and_mask(int key, float (&scores)[8][4]) const {
    const float scale = args.shape.score_scale * kLog2E;
#pragma unroll
    for (int i = 0; i < 32; ++i) scores[i / 4][i % 4] *= scale;
    if (key + kPageTokens - 1 <= item.position) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int last = item.position + (first_row + lane_ / 4 + 8 * half) / group - key - lane_ % 4 * 2;
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        if (i / 2 * 8 + i % 2 > last) scores[i / 2][2 * half + i % 2] = -INFINITY;
      }
    }
  }

  template <int kFragments>
  __device__ void write(const AttentionSums<kFragments>& sums) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_row + lane_ / 4 + 8 * half;
      if (row >= live_rows()) continue;
      if (item.parts == 1) {
        write_result(sums, row, half);
      } else {
        write_partial(sums, row, half);
      }
    }
  }

  const AttentionArgs& args;
  const AttentionItem item;
  const int kv_head;
  const int group;
  const int first_row;
  const int first_column;

 private:
  __device__ Bf16* result_of(int row) const {
    return args.out + int64_t{item.first_row + row / group} * args.out_stride + head_of(row) * kSize;
  }

  template <int kFragments>
  __device__ void write_result(const AttentionSums<kFragments>& sums, int row, int half) const {
    const int column = first_column + lane_ % 4 * 2;
    const Bf16* gate = ProjectedRow(args, item.first_row + row / group).gate(head_of(row)) + column;
    // All loads come before the first store, which might otherwise alias them.
    uint32_t pairs[kFragments];
#pragma unroll
    for (int f = 0; f < kFragments; ++f)
      pairs[f] = args.shape.gated ? reinterpret_cast<const uint32_t*>(gate)[4 * f] : 0;
    auto* out = reinterpret_cast<uint32_t*>(result_of(row) + column);
#pragma unroll
    for (int f = 0; f < kFragments; ++f) {
      out[4 * f] = finish_pair({sums.weighted[f][2 * half], sums.weighted[f][2 * half + 1]}, sums.weight_sum[half],
                               args.shape.gated, pairs[f]);
    }
  }

  template <int kFragments>
  __device__ void write_partial(const AttentionSums<kFragments>& sums, int row, int half) const {
    auto* pairs = reinterpret_cast<float2*>(partial_row(args, item, kv_head, item.part, row));
#pragma unroll
    for (int f = 0; f < kFragments; ++f) {
      pairs[first_column / 2 + 4 * f + lane_ % 4] = {sums.weighted[f][2 * half], sums.weighted[f][2 * half + 1]};
    }
    if (first_column == 0 && lane_ % 4 == 0) pairs[kSize / 2] = {sums.largest[half], sums.weight_sum[half]};
  }

  const int lane_ = threadIdx.x % 32;
};

}  // namespace lockstep::cuda
