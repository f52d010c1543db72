// How a warp of MoE decode loads its weights: a run of row tiles, through a ring of its own. It is its own producer,
// so the ring needs only "full" barriers. With few warps on a scheduler, every instruction between two pieces counts.
#pragma once

#include "backend/cuda/moe/decode_plan.h"
#include "backend/cuda/runtime/stage_fill.cuh"

namespace lockstep::cuda {

__device__ inline uint8_t* dynamic_shared() {
  extern __shared__ __align__(128) uint8_t shared[];
  return shared;
}

// The barriers of the warp's rings, which no other warp uses. The lanes of a warp would take turns, so one does all.
__device__ inline void init_ring_barriers(const ExpertSchedule& plan, int warp) {
  const auto init = [warp](const ExpertRing& ring) {
    if (warp < ring.first_warp || warp >= ring.first_warp + ring.warps) return;
    const uint32_t first = shared_address(dynamic_shared()) + ring.barriers_offset + warp * kWarpBarrierBytes;
#pragma unroll 1
    for (int piece = 0; piece < ring.pieces; ++piece) {
      if (threadIdx.x % 32 == 0) barrier_init(first + 8 * piece, kFillingLanes);
    }
  };
  init(plan.router);
  init(plan.up);
  init(plan.down);
  fence_async_proxy();
  __syncwarp();
}

class WarpRing {
 public:
  __device__ WarpRing(const ExpertRing& ring, int warp)
      : ring_(shared_address(dynamic_shared()) + ring.offset +
              (warp - ring.first_warp) * ring.pieces * ring.piece_bytes),
        barriers_(shared_address(dynamic_shared()) + ring.barriers_offset + warp * kWarpBarrierBytes),
        pieces_(ring.pieces),
        stride_(ring.piece_bytes) {}

  // The last run must have been read to its end.
  __device__ void describe(int piece_bytes, int row_tile_bytes, int tiles) {
    piece_bytes_ = piece_bytes;
    row_tile_bytes_ = row_tile_bytes;
    left_in_tile_ = row_tile_bytes;
    left_ = tiles * row_tile_bytes;
  }

  // If the same run `has_started` through another object, this one only catches up.
  __device__ void start(const uint8_t* weights, bool has_started = false) {
    next_ = weights;
#pragma unroll 1
    for (int count = 0, piece = piece_; count < pieces_ && left_ > 0; ++count) {
      const int bytes = next_bytes();
      request(piece, has_started ? 0 : bytes);
      skip(bytes);
      piece = piece + 1 == pieces_ ? 0 : piece + 1;
    }
  }

  __device__ void prefetch_rest() const {
    if (threadIdx.x % 32 == 0 && left_ > 0) prefetch_to_l2(next_, left_);
  }

  // Keeps the bytes that are still to be requested in shared memory, for another warp to watch.
  __device__ void report_to(volatile int* progress) { progress_ = progress; }

  __device__ uint32_t wait_for_piece() const {
    barrier_wait(barriers_ + 8 * piece_, parity_);
    return ring_ + piece_ * stride_;
  }

  // Gives the piece's slot to the next request. `dependency` is a word of the warp's last load from it, as for
  // barrier_arrive_after.
  __device__ void refill(uint32_t dependency, bool is_wanted = true) {
    const int bytes = is_wanted ? next_bytes() : 0;
    request(piece_ | (dependency & (gridDim.z - 1)), bytes);
    skip(bytes);
    if (progress_ != nullptr) *progress_ = left_;
  }

  __device__ void advance() {
    const bool wraps = piece_ + 1 == pieces_;
    piece_ = wraps ? 0 : piece_ + 1;
    parity_ ^= wraps ? 1 : 0;
  }

 private:
  // No piece spans two row tiles.
  __device__ int next_bytes() const { return min(min(piece_bytes_, left_in_tile_), left_); }

  // With no bytes this does nothing. It has no branch, so that it can be scheduled among the multiplications. Unlike
  // `lane == 0`, elect.sync spares the compiler a loop around the request.
  __device__ void request(int piece, int bytes) const {
    if constexpr (kIsAmpere) return copy(piece, bytes);
    asm volatile(
        "{.reg .pred one; elect.sync _|one, 0xffffffff; setp.ne.and.b32 one, %2, 0, one;"
        "@one mbarrier.arrive.expect_tx.shared::cta.b64 _, [%3], %2;"
        "@one cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], "
        "%4;}" ::"r"(ring_ + piece * stride_),
        "l"(next_), "r"(bytes), "r"(barriers_ + 8 * piece), "l"(l2_policy(true))
        : "memory");
  }

  // Without TMA each lane copies its share, and arrives once that has landed.
  __device__ void copy(int piece, int bytes) const {
    const int first = threadIdx.x % 32 * 16;
    const uint32_t to = ring_ + piece * stride_ + first;
    __syncwarp();
#pragma unroll
    for (int at = 0; at < ring_piece_bytes(Packing::kBf16); at += kWarpCopyBytes) {
      async_copy_if(at < bytes - first, to + at, next_ + first + at);
    }
    if (bytes == 0) return;
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barriers_ + 8 * piece) : "memory");
  }

  __device__ void skip(int bytes) {
    next_ += static_cast<uint32_t>(bytes);
    left_ -= bytes;
    left_in_tile_ = left_in_tile_ == bytes ? row_tile_bytes_ : left_in_tile_ - bytes;
  }

  uint32_t ring_;
  uint32_t barriers_;
  int pieces_;
  int stride_;
  int piece_ = 0;
  volatile int* progress_ = nullptr;
  uint32_t parity_ = 0;

  // What is still to be requested.
  const uint8_t* next_ = nullptr;
  int piece_bytes_ = 0;
  int left_ = 0;
  int left_in_tile_ = 0;
  int row_tile_bytes_ = 0;
};

}  // namespace lockstep::cuda
