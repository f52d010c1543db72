// How the second pass of a decode merges a tile's KV splits with no kernel of its own. The blocks of later splits send
// their partial rows as moe/exchange.cuh does, and that of the first polls them. The first pass has cleared the rows.
#pragma once

#include "backend/cuda/attention/tile.cuh"
#include "backend/cuda/moe/exchange.cuh"

namespace lockstep::cuda {

template <class Tile>
__device__ void clear_handed_rows(const Tile& tile, int warp, int warps) {
  const int units = partial_row_floats(tile.args.shape.head_size) / 4;
#pragma unroll 1
  for (int row = warp; row < tile.live_rows(); row += warps) {
    auto* to = reinterpret_cast<uint4*>(partial_row(tile.args, tile.item, tile.kv_head, tile.item.part, row));
#pragma unroll 1
    for (int unit = threadIdx.x % 32; unit < units; unit += 32) to[unit] = {};
  }
}

__device__ inline void send_pair(float* to, float first, float second) {
  asm volatile("st.relaxed.gpu.global.v2.u32 [%0], {%1, %2};" ::"l"(to), "r"(~__float_as_uint(first)),
               "r"(~__float_as_uint(second))
               : "memory");
}

__device__ inline void poll_pair(uint2& pair, const float* from) {
  asm volatile("ld.relaxed.gpu.global.v2.u32 {%0, %1}, [%2];" : "=r"(pair.x), "=r"(pair.y) : "l"(from) : "memory");
}

// A lane has two columns of rows g and g + 8.
template <class Tile>
__device__ void hand_over_split(const Tile& tile, int column, const AttentionSums<1>& sums) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = threadIdx.x % 32 / 4 + 8 * half;
    if (row >= tile.live_rows()) break;
    float* to = partial_row(tile.args, tile.item, tile.kv_head, tile.item.part, row);
    send_pair(to + column, sums.weighted[0][2 * half], sums.weighted[0][2 * half + 1]);
    if (column == 0) send_pair(to + tile.args.shape.head_size, sums.largest[half], sums.weight_sum[half]);
  }
}

// With the bits of reduce.cu.
template <class Tile>
__device__ void merge_handed_splits(const Tile& tile, int column, const AttentionSums<1>& sums,
                                    const typename Tile::Output& output) {
  constexpr int kOthers = kMostHandedParts - 1;
  const int others = tile.item.parts - 1;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (output.pairs[half] == nullptr) break;
    const int row = threadIdx.x % 32 / 4 + 8 * half;
    uint2 weighted[kOthers];
    uint2 scalars[kOthers];
    uint32_t least = 0;
#pragma unroll 1
    for (int polls = 0; least == 0; ++polls) {
      if (polls == kMostPolls) __trap();
#pragma unroll
      for (int i = 0; i < kOthers; ++i) {
        const float* from = partial_row(tile.args, tile.item, tile.kv_head, min(i + 1, others), row);
        poll_pair(weighted[i], from + column);
        poll_pair(scalars[i], from + tile.args.shape.head_size);
      }
      least = 1;
#pragma unroll
      for (int i = 0; i < kOthers; ++i) {
        least = min(least, min(min(weighted[i].x, weighted[i].y), min(scalars[i].x, scalars[i].y)));
      }
    }
    float largest = kNoScore;
    float weight_sum = 0;
    float2 total = {};
    const auto add = [&](float2 values, float2 base_and_sum) {
      const SplitMerge merge(largest, base_and_sum.x);
      total = {merge(total.x, values.x), merge(total.y, values.y)};
      weight_sum = merge(weight_sum, base_and_sum.y);
    };
    const auto sent = [](uint2 pair) { return float2{__uint_as_float(~pair.x), __uint_as_float(~pair.y)}; };
    add({sums.weighted[0][2 * half], sums.weighted[0][2 * half + 1]}, {sums.largest[half], sums.weight_sum[half]});
#pragma unroll
    for (int i = 0; i < kOthers; ++i) {
      if (i < others) add(sent(weighted[i]), sent(scalars[i]));
    }
    weight_sum = with_sink(weight_sum, largest, output.sinks[half]);
    output.pairs[half][0] = finish_pair(total, weight_sum, tile.args.shape.gated, output.gates[half][0]);
  }
}

}  // namespace lockstep::cuda
