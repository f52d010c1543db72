// The GEMV of MoE decode. One warp loads a run of row tiles through a ring of its own, and multiplies them by one
// token. It is its own producer, so the ring needs only "full" barriers. With few warps on a scheduler, every
// instruction between two pieces counts.
#pragma once

#include "backend/cuda/moe/decode_plan.h"
#include "backend/cuda/weights/tiles.cuh"

namespace lockstep::cuda {

__device__ inline uint8_t* dynamic_shared() {
  extern __shared__ __align__(128) uint8_t shared[];
  return shared;
}

// The named barrier at which a ring tells one other warp that it has requested all of its run.
inline constexpr int kDrainedBarrier = 1;

class WarpRing {
 public:
  __device__ WarpRing(const ExpertRing& ring, int warp)
      : ring_(ring.offset + warp * ring.pieces * ring.piece_bytes),
        barriers_(shared_address(dynamic_shared()) + ring.barriers_offset + 8 * warp * ring.pieces),
        pieces_(ring.pieces),
        stride_(ring.piece_bytes) {}

  // The last run must have been read to its end.
  __device__ void start(const uint8_t* weights, const GemmShape& shape, int row_tile_bytes, int tiles,
                        bool signals = false) {
    next_ = weights;
    row_tile_bytes_ = row_tile_bytes;
    left_in_tile_ = row_tile_bytes;
    left_ = tiles * row_tile_bytes;
    signals_ = signals;
    const int piece_bytes = ring_piece_bytes(shape.packing);
#pragma unroll 1
    for (int count = 0, piece = piece_; count < pieces_ && left_ > 0; ++count) {
      request(piece, piece_bytes);
      piece = piece + 1 == pieces_ ? 0 : piece + 1;
    }
  }

  __device__ void prefetch_rest() const {
    if (threadIdx.x % 32 == 0 && left_ > 0) prefetch_to_l2(next_, left_);
  }

  // The raw sums of rows g and g + 8 of the next row tile, for lane 4 g + t, in the k16 steps of the grouped GEMM.
  __device__ float2 multiply(Packing packing, int k_tiles, uint32_t row);

  template <class WeightTile>
  __device__ float2 multiply_tile(int k_tiles, uint32_t row) {
    constexpr int kTiles = ring_piece_tiles(WeightTile::kPacking);
    float sums[4] = {};
    // All eight columns of the operand are the one token.
    uint32_t inputs = row + threadIdx.x % 32 / 8 * 16;
#pragma unroll 1
    for (; k_tiles > 0; k_tiles -= kTiles, inputs += 2 * kTiles * kTileCols) {
      const uint8_t* from = dynamic_shared() + ring_ + piece_ * stride_;
      barrier_wait(barriers_ + 8 * piece_, parity_);
      if (k_tiles >= kTiles) {
        add_tiles<WeightTile, kTiles>(from, inputs, sums);
      } else {
#pragma unroll 1
        for (int i = 0; i < k_tiles; ++i)
          add_tiles<WeightTile, 1>(from + i * WeightTile::kBytes, inputs + 2 * i * kTileCols, sums);
      }
      if (left_ > 0) request(piece_, kTiles * WeightTile::kBytes);
      const bool wraps = piece_ + 1 == pieces_;
      piece_ = wraps ? 0 : piece_ + 1;
      parity_ ^= wraps ? 1 : 0;
    }
    return {sums[0], sums[2]};
  }

 private:
  template <class WeightTile, int kTiles>
  __device__ static void add_tiles(const uint8_t* from, uint32_t inputs, float (&sums)[4]) {
    WeightTile tiles[kTiles];
#pragma unroll
    for (int i = 0; i < kTiles; ++i) tiles[i].load(from + i * WeightTile::kBytes, threadIdx.x % 32);
#pragma unroll
    for (int i = 0; i < kTiles; ++i) tiles[i].multiply(inputs + 2 * i * kTileCols, sums);
  }

  // No piece spans two row tiles. Unlike `lane == 0`, elect.sync spares the compiler a loop around the request.
  __device__ void request(int piece, int piece_bytes) {
    const int bytes = min(piece_bytes, left_in_tile_);
    asm volatile(
        "{.reg .pred one; elect.sync _|one, 0xffffffff;"
        "@one mbarrier.arrive.expect_tx.shared::cta.b64 _, [%3], %2;"
        "@one cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];}" ::"r"(
            shared_address(dynamic_shared()) + ring_ + piece * stride_),
        "l"(next_), "r"(bytes), "r"(barriers_ + 8 * piece)
        : "memory");
    next_ += bytes;
    left_ -= bytes;
    left_in_tile_ = left_in_tile_ == bytes ? row_tile_bytes_ : left_in_tile_ - bytes;
    if (signals_ && left_ == 0) arrive_threads(kDrainedBarrier, 64);
  }

  int ring_;
  uint32_t barriers_;
  int pieces_;
  int stride_;
  int piece_ = 0;
  uint32_t parity_ = 0;

  // What is still to be requested.
  const uint8_t* next_ = nullptr;
  int left_ = 0;
  int left_in_tile_ = 0;
  int row_tile_bytes_ = 0;
  int signals_ = 0;
};

struct TileResult {
  WarpRing ring;
  float2 sums;
};

// Not inlined: one copy serves all three phases, so only the first misses the instruction cache.
__device__ inline __noinline__ TileResult multiply_next_tile(WarpRing ring, Packing packing, int k_tiles,
                                                             uint32_t row) {
  const float2 sums = visit_weight_tile(
      packing, [&]<class WeightTile>(WeightTile) { return ring.multiply_tile<WeightTile>(k_tiles, row); });
  return {ring, sums};
}

__device__ inline float2 WarpRing::multiply(Packing packing, int k_tiles, uint32_t row) {
  const TileResult result = multiply_next_tile(*this, packing, k_tiles, row);
  *this = result.ring;
  return result.sums;
}

}  // namespace lockstep::cuda
