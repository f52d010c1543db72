// How a warp of MoE decode loads its weights: a run of row tiles, through a ring of its own. It is its own producer,
// so the ring needs only "full" barriers. With few warps on a scheduler, every instruction between two pieces counts.
#pragma once

#include "backend/cuda/moe/decode_plan.h"
#include "backend/cuda/runtime/ptx.cuh"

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
  __device__ void describe(int piece_bytes, int row_tile_bytes, int tiles, bool signals = false) {
    piece_bytes_ = piece_bytes;
    row_tile_bytes_ = row_tile_bytes;
    left_in_tile_ = row_tile_bytes;
    left_ = tiles * row_tile_bytes;
    signals_ = signals;
  }

  __device__ void start(const uint8_t* weights) {
    next_ = weights;
#pragma unroll 1
    for (int count = 0, piece = piece_; count < pieces_ && left_ > 0; ++count) {
      request(piece);
      piece = piece + 1 == pieces_ ? 0 : piece + 1;
    }
  }

  __device__ void prefetch_rest() const {
    if (threadIdx.x % 32 == 0 && left_ > 0) prefetch_to_l2(next_, left_);
  }

  __device__ const uint8_t* wait_for_piece() const {
    barrier_wait(barriers_ + 8 * piece_, parity_);
    return dynamic_shared() + ring_ + piece_ * stride_;
  }

  // Gives the piece's slot to the next request. `dependency` is a word computed from the warp's loads from it, as for
  // barrier_arrive_after.
  __device__ void release_piece(uint32_t dependency) {
    request(piece_ | (dependency & (gridDim.z - 1)));
    const bool wraps = piece_ + 1 == pieces_;
    piece_ = wraps ? 0 : piece_ + 1;
    parity_ ^= wraps ? 1 : 0;
  }

 private:
  // No piece spans two row tiles, and past the run's end this does nothing. It has no branch, so that it can be
  // scheduled among the multiplications. Unlike `lane == 0`, elect.sync spares the compiler a loop around the request.
  __device__ void request(int piece) {
    const int bytes = min(min(piece_bytes_, left_in_tile_), left_);
    asm volatile(
        "{.reg .pred one; elect.sync _|one, 0xffffffff; setp.ne.and.b32 one, %2, 0, one;"
        "@one mbarrier.arrive.expect_tx.shared::cta.b64 _, [%3], %2;"
        "@one cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
        "setp.eq.b32 one, %4, 1; @one bar.arrive %5, 64;}" ::"r"(shared_address(dynamic_shared()) + ring_ +
                                                                 piece * stride_),
        "l"(next_), "r"(bytes), "r"(barriers_ + 8 * piece), "r"(left_ == bytes ? signals_ : 0), "n"(kDrainedBarrier)
        : "memory");
    next_ += bytes;
    left_ -= bytes;
    left_in_tile_ = left_in_tile_ == bytes ? row_tile_bytes_ : left_in_tile_ - bytes;
    signals_ = left_ == 0 ? 0 : signals_;
  }

  int ring_;
  uint32_t barriers_;
  int pieces_;
  int stride_;
  int piece_ = 0;
  uint32_t parity_ = 0;

  // What is still to be requested.
  const uint8_t* next_ = nullptr;
  int piece_bytes_ = 0;
  int left_ = 0;
  int left_in_tile_ = 0;
  int row_tile_bytes_ = 0;
  int signals_ = 0;
};

}  // namespace lockstep::cuda
