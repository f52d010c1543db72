// The GEMV of MoE decode for weights that are expanded to BF16: one warp multiplies a row tile by one token.
#pragma once

#include "backend/cuda/moe/warp_ring.cuh"
#include "backend/cuda/weights/tiles.cuh"

namespace lockstep::cuda {

// The raw sums of rows g and g + 8 of the ring's next row tile, for lane 4 g + t, in the k16 steps of any GEMM.
// If it `waits`, `wait_for_row` is called once the first piece is in registers and its slot is being refilled.
template <class WeightTile, class Wait>
__device__ __forceinline__ float2 multiply_row_tile(WarpRing& ring, int k_tiles, uint32_t row, bool waits,
                                                    Wait wait_for_row) {
  constexpr int kTiles = ring_piece_tiles(WeightTile::kPacking);
  const int lane = threadIdx.x % 32;
  float sums[4] = {};
  // All eight columns of the operand are the one token.
  uint32_t inputs = row + lane / 8 * 16;
  WeightTile tiles[kTiles];
  // The last piece may be short. The rest of its slot is loaded and ignored.
  const auto load = [&] {
    const auto* piece = static_cast<const uint8_t*>(__cvta_shared_to_generic(ring.wait_for_piece()));
#pragma unroll
    for (int i = 0; i < kTiles; ++i) tiles[i].load(piece + i * WeightTile::kBytes, lane);
  };
  const auto dependency = [&] {
    uint32_t all = 0;
#pragma unroll
    for (const WeightTile& tile : tiles) all |= tile.dependency();
    return all;
  };
  load();
  if (waits) {
    ring.refill(dependency());
    wait_for_row();
  }
#pragma unroll 1
  for (; k_tiles >= kTiles; waits = false) {
    tiles[0].multiply(inputs, sums);
    ring.refill(dependency(), !waits);
    ring.advance();
#pragma unroll
    for (int i = 1; i < kTiles; ++i) tiles[i].multiply(inputs + 2 * i * kTileCols, sums);
    k_tiles -= kTiles;
    inputs += 2 * kTiles * kTileCols;
    if (k_tiles == 0) return {sums[0], sums[2]};
    load();
  }
  ring.refill(dependency(), !waits);
  ring.advance();
#pragma unroll 1
  for (; k_tiles > 0; --k_tiles, inputs += 2 * kTileCols) {
    tiles[0].multiply(inputs, sums);
#pragma unroll
    for (int i = 1; i < kTiles - 1; ++i) tiles[i - 1] = tiles[i];
  }
  return {sums[0], sums[2]};
}

}  // namespace lockstep::cuda
