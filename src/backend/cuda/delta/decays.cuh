// Decays, and the decayed dot products of a chunk's tokens. This is all that Gated DeltaNet and KDA do differently in
// preparing a chunk. gather<false> gives q_i D(j, i) k_j at (i, j) for j <= i, and gather<true> gives k_i D(j, i) k_j
// at (j, i) for j < i. The other entries are unspecified.
#pragma once

#include "backend/cuda/delta/inputs.cuh"

namespace lockstep::cuda {

// Replaces each a + bias by its decay, as DeltaShape defines it.
template <int kCount>
__device__ void to_decays(float (&values)[kCount], float rate, float floor) {
  if (floor < 0) {
#pragma unroll
    for (float& x : values) x = fast_exp2(floor * kLog2E * sigmoid(-rate * x));
    return;
  }
#pragma unroll
  for (float& x : values) {
    // softplus. lg2.approx is inaccurate near 1, which matters for a slow decay, so a series serves there.
    const float small = fast_exp(-fabsf(x));
    const float series = small * fmaf(small, fmaf(small, kLog2E / 3, -kLog2E / 2), kLog2E);
    x = fast_exp2(rate * fmaf(fmaxf(x, 0), kLog2E, small < 0.03F ? series : fast_log2(1 + small)));
  }
}

// sums += left * right^T, where `right` is laid out as load_tile leaves it.
__device__ inline void multiply_tiles(TileSums& sums, const uint32_t (&left)[4], const uint32_t (&right)[4]) {
  mma_f16(sums[0], left, right[0], right[1]);
  mma_f16(sums[1], left, right[2], right[3]);
}

__device__ inline void load_tile(uint32_t (&tile)[4], const HeadRows& rows, int index) {
  load_matrices(tile, shared_address(&rows[0][16 * index] + tile_lane_offset(threadIdx.x % 32, kHeadStride)));
}

// Where a lane points to load or store 16 columns as a left operand.
template <class Row>
__device__ uint32_t left_operand_address(const Row* rows, int first_column) {
  return shared_address(&rows[threadIdx.x % 16][first_column + threadIdx.x % 32 / 16 * 8]);
}

class HeadProducts {
 public:
  // [i][j] is D(j, i). A further column has the decays from the start.
  using Workspace = float[kDeltaChunk][kDeltaChunk + 4];

  __device__ HeadProducts(const DeltaHead<false>& head, Workspace& between)
      : between_(between),
        rate_(head.args.decay_rate[head.index]),
        bias_(head.args.decay_bias[head.index]),
        floor_(head.args.shape.decay_floor) {}

  // Called by one warp, in which lane i passes the `a` of token i.
  __device__ void multiply_decays(float a, bool is_live, HeadDecays& decays) const {
    float decay[1] = {a + bias_};
    to_decays(decay, rate_, floor_);
    const int since = lane_ < kDeltaChunk ? lane_ : -1;
    float product = 1;
#pragma unroll
    for (int i = 0; i < kDeltaChunk; ++i) {
      const float factor = __shfl_sync(kFullWarp, is_live ? decay[0] : 1, i);
      product *= i > since ? factor : 1;
      if (lane_ <= kDeltaChunk) between_[i][lane_] = product;
    }
    __syncwarp();
    if (lane_ >= kDeltaChunk) return;
    decays.from_start[lane_] = between_[lane_][kDeltaChunk];
    decays.to_end[lane_] = product;
  }

  template <bool kOfKeys>
  __device__ void gather(const PreparedChunk<false>& chunk, TileSums& sums) const {
#pragma unroll
    for (int tile = 0; tile < kHeadTiles; ++tile) {
      uint32_t keys[4];
      load_tile(keys, chunk.heads[1], tile);
      uint32_t left[4];
      load_matrices(left, left_operand_address(chunk.heads[kOfKeys ? 1 : 0], 16 * tile));
      multiply_tiles(sums, left, keys);
    }
#pragma unroll
    for (int entry = 0; entry < 8; ++entry) {
      const int row = lane_ / 4 + entry / 2 % 2 * 8;
      const int column = entry / 4 * 8 + lane_ % 4 * 2 + entry % 2;
      sums[entry / 4][entry % 4] *= kOfKeys ? between_[column][row] : between_[row][column];
    }
  }

 private:
  Workspace& between_;
  const float rate_;
  const float bias_;
  const float floor_;
  const int lane_ = threadIdx.x % 32;
};

// A decay for each channel has to enter before the sum over channels, so it must be split between the two tokens.
// Blocks of 1, 2, 4 and 8 tokens are joined in pairs. A token of the earlier block is decayed to its end, and one of
// the later block from its start. No factor exceeds 1, and one matrix product serves every pair that a round joins.
class ChannelProducts {
 public:
  // What each warp sums over its 16 channels.
  using Workspace = float4[kDeltaWarps][2][32];

  __device__ ChannelProducts(const DeltaHead<true>& head, Workspace& parts)
      : parts_(parts), rate_(head.args.decay_rate[head.index]), floor_(head.args.shape.decay_floor) {
    const float* bias = head.args.decay_bias + head.index * kDeltaHeadSize + 16 * warp_ + lane_ % 4 * 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) bias_[half] = *reinterpret_cast<const float2*>(bias + 8 * half);
  }

  // Called by every warp. Leaves q and k decayed.
  __device__ void multiply_channels(const InputWindow<true>& window, int live, PreparedChunk<true>& chunk) const {
    Spans spans = single_tokens(window, live);
    const uint32_t query_address = left_operand_address(chunk.heads[0], 16 * warp_);
    const uint32_t key_address = left_operand_address(chunk.heads[1], 16 * warp_);
    uint32_t queries[4];
    uint32_t keys[4];
    load_matrices(queries, query_address);
    load_matrices(keys, key_address);
    TileSums sums = {};
    multiply_tiles(sums, queries, {keys[0], keys[2], keys[1], keys[3]});
#pragma unroll
    for (int size = 1; size < kDeltaChunk; size *= 2) {
      multiply_across(size, spans, queries, keys, sums);
      join(size, spans);
    }
    uint32_t keys_to_end[4];
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      const uint32_t from_start = pack_f16(spans.from_start[2 * r], spans.from_start[2 * r + 1]);
      keys_to_end[r] = multiply_f16(keys[r], pack_f16(spans.to_end[2 * r], spans.to_end[2 * r + 1]));
      keys[r] = multiply_f16(keys[r], from_start);
      queries[r] = multiply_f16(queries[r], from_start);
    }
    store_four_matrices(query_address, queries);
    store_four_matrices(key_address, keys);
    store_four_matrices(left_operand_address(chunk.decays.keys_to_end, 16 * warp_), keys_to_end);
    if (lane_ < 4) chunk.decays.whole[warp_][lane_] = {spans.whole(0), spans.whole(1), spans.whole(4), spans.whole(5)};
#pragma unroll
    for (int n = 0; n < 2; ++n) parts_[warp_][n][lane_] = {sums[n][0], sums[n][1], sums[n][2], sums[n][3]};
  }

  template <bool kOfKeys>
  __device__ void gather(const PreparedChunk<true>& /*chunk*/, TileSums& sums) const {
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      float4 sum = parts_[0][n][lane_];
#pragma unroll
      for (int warp = 1; warp < kDeltaWarps; ++warp) sum = sum + parts_[warp][n][lane_];
      sums[n][0] = sum.x;
      sums[n][1] = sum.y;
      sums[n][2] = sum.z;
      sums[n][3] = sum.w;
    }
  }

 private:
  // Decays within each token's block, laid out as a left operand: value e is of token lane / 4 + 8 * (e / 2 % 2).
  struct Spans {
    __device__ float whole(int e) const { return from_start[e] * to_end[e]; }

    float from_start[8];
    float to_end[8];
  };

  __device__ int token_of(int value) const { return lane_ / 4 + value / 2 % 2 * 8; }
  __device__ bool is_later(int value, int size) const {
    return size == 8 ? value / 2 % 2 != 0 : (lane_ / 4 & size) != 0;
  }

  __device__ Spans single_tokens(const InputWindow<true>& window, int live) const {
    uint32_t a[4];
    load_matrices(a, left_operand_address(window + kEarlierRows, 3 * kDeltaHeadSize + 16 * warp_));
    float decays[8];
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      decays[2 * r] = low_bf16(a[r]) + bias_[r / 2].x;
      decays[2 * r + 1] = high_bf16(a[r]) + bias_[r / 2].y;
    }
    to_decays(decays, rate_, floor_);
    Spans spans;
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      spans.from_start[e] = token_of(e) < live ? decays[e] : 1;
      spans.to_end[e] = 1;
    }
    return spans;
  }

  // Sets the entries of `sums` whose tokens lie in two blocks of `size` that are about to be joined.
  __device__ void multiply_across(int size, const Spans& spans, const uint32_t (&queries)[4], const uint32_t (&keys)[4],
                                  TileSums& sums) const {
    uint32_t left[4];
    uint32_t right[4];
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      const bool later = is_later(2 * r, size);
      const uint32_t decay = pack_f16(later ? spans.from_start[2 * r] : spans.to_end[2 * r],
                                      later ? spans.from_start[2 * r + 1] : spans.to_end[2 * r + 1]);
      left[r] = multiply_f16(later ? queries[r] : keys[r], decay);
      right[r] = multiply_f16(keys[r], decay);
    }
    TileSums across = {};
    multiply_tiles(across, left, {right[0], right[2], right[1], right[3]});
#pragma unroll
    for (int entry = 0; entry < 8; ++entry) {
      const bool is_corner = entry / 4 != entry / 2 % 2;
      const int distance = lane_ / 4 ^ (lane_ % 4 * 2 + entry % 2);
      if (size == 8 ? is_corner : !is_corner && distance / size == 1) {
        sums[entry / 4][entry % 4] = across[entry / 4][entry % 4];
      }
    }
  }

  __device__ void join(int size, Spans& spans) const {
    float other[8];
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      other[e] = size == 8 ? spans.whole(e ^ 2) : __shfl_xor_sync(kFullWarp, spans.whole(e), 4 * size);
    }
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      if (is_later(e, size)) spans.from_start[e] *= other[e];
      if (!is_later(e, size)) spans.to_end[e] *= other[e];
    }
  }

  Workspace& parts_;
  const float rate_;
  const float floor_;
  const int warp_ = threadIdx.x / 32;
  const int lane_ = threadIdx.x % 32;
  float2 bias_[2];
};

template <bool kPerChannel>
using DecayedProducts = std::conditional_t<kPerChannel, ChannelProducts, HeadProducts>;

}  // namespace lockstep::cuda
