// Decays, and the decayed dot products of a chunk's tokens. This is all that Gated DeltaNet and KDA do differently in
// preparing a chunk. gather<false> gives q_i D(j, i) k_j at (i, j) for j <= i, and gather<true> gives k_i D(j, i) k_j
// at (j, i) for j < i. The other entries are unspecified.
#pragma once

#include "backend/cuda/delta/chunk.cuh"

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

class HeadProducts {
 public:
  // [i][j] is D(j, i). A further column has the decays from the start.
  using Workspace = float[kDeltaChunk][kDeltaChunk + 4];

  __device__ explicit HeadProducts(Workspace& between) : between_(between) {}

  // Called by one warp, in which lane i passes the decay of token i.
  __device__ void multiply_decays(float decay, HeadDecays& decays) const {
    const int since = lane_ < kDeltaChunk ? lane_ : -1;
    float product = 1;
#pragma unroll
    for (int i = 0; i < kDeltaChunk; ++i) {
      const float factor = __shfl_sync(kFullWarp, decay, i);
      product *= i > since ? factor : 1;
      if (lane_ <= kDeltaChunk) between_[i][lane_] = product;
    }
    __syncwarp();
    if (lane_ >= kDeltaChunk) return;
    decays.from_start[lane_] = between_[lane_][kDeltaChunk];
    decays.to_end[lane_] = product;
  }

  template <bool kOfKeys>
  __device__ void gather(const ChunkRows& rows, TileSums& sums) const {
    TileSums parts[2] = {};  // Two chains of MMAs take half as long as one.
#pragma unroll
    for (int tile = 0; tile < kHeadTiles; ++tile) {
      uint32_t keys[4];
      load_tile(keys, rows.keys, tile);
      uint32_t left[4];
      load_matrices(left, left_operand_address(kOfKeys ? rows.keys : rows.queries, 16 * tile));
      multiply_tiles(parts[tile % 2], left, keys);
    }
#pragma unroll
    for (int entry = 0; entry < 8; ++entry) {
      const int row = lane_ / 4 + entry / 2 % 2 * 8;
      const int column = entry / 4 * 8 + lane_ % 4 * 2 + entry % 2;
      const float sum = parts[0][entry / 4][entry % 4] + parts[1][entry / 4][entry % 4];
      sums[entry / 4][entry % 4] = sum * (kOfKeys ? between_[column][row] : between_[row][column]);
    }
  }

 private:
  Workspace& between_;
  const int lane_ = threadIdx.x % 32;
};

// A decay for each channel has to enter before the sum over channels, so it must be split between the two tokens.
// Blocks of 1, 2, 4 and 8 tokens are joined in pairs. A token of the earlier block is decayed to its end, and one of
// the later block from its start. No factor exceeds 1, and one matrix product serves every pair that a round joins.
class ChannelProducts {
 public:
  // The sums over each tile of channels.
  using Workspace = float4[kHeadTiles][2][32];

  __device__ explicit ChannelProducts(Workspace& parts) : parts_(parts) {}

  // Called by a warp for each tile of 16 channels, with their decays laid out as in Spans. Leaves q and k decayed.
  __device__ void multiply_channels(int tile, const float (&decays)[8], PreparedChunk<true>& chunk) const {
    Spans spans;
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      spans.from_start[e] = decays[e];
      spans.to_end[e] = 1;
    }
    const uint32_t query_address = left_operand_address(chunk.rows.queries, 16 * tile);
    const uint32_t key_address = left_operand_address(chunk.rows.keys, 16 * tile);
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
    store_four_matrices(left_operand_address(chunk.keys_to_end, 16 * tile), keys_to_end);
    if (lane_ < 4)
      chunk.terms.decays.whole[tile][lane_] = {spans.whole(0), spans.whole(1), spans.whole(4), spans.whole(5)};
#pragma unroll
    for (int n = 0; n < 2; ++n) parts_[tile][n][lane_] = {sums[n][0], sums[n][1], sums[n][2], sums[n][3]};
  }

  template <bool kOfKeys>
  __device__ void gather(const ChunkRows& /*rows*/, TileSums& sums) const {
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      float4 sum = parts_[0][n][lane_];
#pragma unroll
      for (int tile = 1; tile < kHeadTiles; ++tile) sum = sum + parts_[tile][n][lane_];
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

  __device__ bool is_later(int value, int size) const {
    return size == 8 ? value / 2 % 2 != 0 : (lane_ / 4 & size) != 0;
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
  const int lane_ = threadIdx.x % 32;
};

template <bool kPerChannel>
using DecayedProducts = std::conditional_t<kPerChannel, ChannelProducts, HeadProducts>;

}  // namespace lockstep::cuda
