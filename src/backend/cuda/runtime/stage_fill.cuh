// Fills a stage of a ring in shared memory, and completes the stage's "full" mbarrier once the bytes have landed. With
// TMA one lane asks for them. On Ampere and Ada the whole warp copies them with cp.async. Either way a fill is one
// arrival, and readers wait with barrier_wait:
//
//   if (lane < kFillingLanes) {
//     begin_fill(full, first_bytes + second_bytes);
//     fill_bytes(first_place, first, first_bytes, full);
//     fill_bytes(second_place, second, second_bytes, full);
//     end_fill(full);
//   }
#pragma once

#include "backend/cuda/runtime/ptx.cuh"

namespace lockstep::cuda {

inline constexpr int kFillingLanes = kIsAmpere ? 32 : 1;
// What a warp copies with one cp.async.
inline constexpr int kWarpCopyBytes = 32 * 16;

// Called by a whole warp, and counts as one arrival: made once the warp's stores and cp.async copies so far have
// landed.
__device__ inline void warp_arrives_after_copies(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
  __syncwarp();
  if (threadIdx.x % 32 == 0) barrier_arrive(barrier);
}

// What any filling lane did before, such as initialising the barrier, comes before the fill.
__device__ inline void begin_fill(uint32_t full, int bytes) {
  if constexpr (kIsAmpere) {
    __syncwarp();
  } else {
    barrier_expect(full, bytes);
  }
}

// Both addresses and the size are multiples of 16.
__device__ inline void fill_bytes(uint32_t to, const void* from, int bytes, uint32_t full) {
  if constexpr (kIsAmpere) {
#pragma unroll 4
    for (int at = threadIdx.x % 32 * 16; at < bytes; at += kWarpCopyBytes) {
      async_copy(to + at, static_cast<const uint8_t*>(from) + at);
    }
  } else {
    bulk_load(to, from, bytes, full);
  }
}

// For bytes that no other block reads, and that should not push activations out of L2.
__device__ inline void fill_bytes_once(uint32_t to, const void* from, int bytes, uint32_t full) {
  if constexpr (kIsAmpere) {
    fill_bytes(to, from, bytes, full);
  } else {
    bulk_load(to, from, bytes, full, l2_policy(true));
  }
}

__device__ inline void end_fill(uint32_t full) {
  if constexpr (kIsAmpere) warp_arrives_after_copies(full);
}

// For a warp that may end before its last stage is read.
__device__ inline void finish_fills() {
  if constexpr (kIsAmpere) wait_for_all_async_copies();
}

}  // namespace lockstep::cuda
