// The GEMV of MoE decode for weights that are expanded to BF16: one warp multiplies a row tile by one token.
#pragma once

#include "backend/cuda/moe/warp_ring.cuh"
#include "backend/cuda/weights/tiles.cuh"

namespace lockstep::cuda {

// The raw sums of rows g and g + 8 of the ring's next row tile, for lane 4 g + t, in the k16 steps of any GEMM.
template <class WeightTile>
__device__ __forceinline__ float2 multiply_row_tile(WarpRing& ring, int k_tiles, uint32_t row) {
  constexpr int kTiles = ring_piece_tiles(WeightTile::kPacking);
  const int lane = threadIdx.x % 32;
  float sums[4] = {};
  // All eight columns of the operand are the one token.
  uint32_t inputs = row + lane / 8 * 16;
#pragma unroll 1
  for (; k_tiles >= kTiles; k_tiles -= kTiles, inputs += 2 * kTiles * kTileCols) {
    const uint8_t* piece = ring.wait_for_piece();
    WeightTile tiles[kTiles];
    uint32_t dependency = 0;
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
      tiles[i].load(piece + i * WeightTile::kBytes, lane);
      dependency |= tiles[i].dependency();
    }
    tiles[0].multiply(inputs, sums);
    ring.release_piece(dependency);
#pragma unroll
    for (int i = 1; i < kTiles; ++i) tiles[i].multiply(inputs + 2 * i * kTileCols, sums);
  }
  if (k_tiles > 0) {
    const uint8_t* piece = ring.wait_for_piece();
#pragma unroll 1
    for (int i = 0; i < k_tiles; ++i) {
      WeightTile tile;
      tile.load(piece + i * WeightTile::kBytes, lane);
      tile.multiply(inputs + 2 * i * kTileCols, sums);
    }
    ring.release_piece(__float_as_uint(sums[0]));
  }
  return {sums[0], sums[2]};
}

}  // namespace lockstep::cuda
