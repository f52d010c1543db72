// How the inputs of few tokens get into a block's shared memory. After a grid barrier that takes three trips through
// L2: the fence, the counter and the load. So for one token a matrix also hands its results over to the next in a
// buffer of their own, where they are their own flags, as in exchange.cuh. That takes one trip.
#pragma once

#include "backend/cuda/gemm/gemv_ring.cuh"
#include "backend/cuda/moe/exchange.cuh"

namespace lockstep::cuda {

__device__ inline void hand_over(Bf16* to, Bf16 value) {
  asm volatile("st.relaxed.gpu.global.u16 [%0], %1;" ::"l"(to), "h"(static_cast<Bf16>(~value)) : "memory");
}

__device__ inline bool have_eight_arrived(uint4 unit) {
  const uint32_t least = __vminu2(__vminu2(unit.x, unit.y), __vminu2(unit.z, unit.w));
  return (least & 0xffff) != 0 && least > 0xffff;
}

// Called by `threads` threads, each of which asks for several units of 16 bytes at a time.
template <int kAtOnce>
__device__ void fetch_row(uint4* to, const uint4* from, int units, int thread, int threads) {
#pragma unroll 1
  for (int first = thread; first < units; first += kAtOnce * threads) {
    uint4 values[kAtOnce] = {};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i * threads < units) poll_unit(values[i], from + first + i * threads);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i * threads < units) to[first + i * threads] = values[i];
    }
  }
  __syncwarp();
}

// Called by all multiplying warps. A thread asks for several units at a time, and again only for the missing ones.
__device__ inline void receive_row(uint4* to, const uint4* from, int units) {
  constexpr int kAtOnce = 4;
  // Nothing arrives sooner, and asking would only delay the stores.
  constexpr int kLeastNanoseconds = 400;
  __nanosleep(kLeastNanoseconds);
#pragma unroll 1
  for (int first = threadIdx.x; first < units; first += kAtOnce * kMmaThreads) {
    uint4 values[kAtOnce] = {};
    bool is_missing[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) is_missing[i] = first + i * kMmaThreads < units;
    int polls = 0;
    do {
      if (++polls == kMostPolls) __trap();
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (is_missing[i]) poll_unit(values[i], from + first + i * kMmaThreads);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const uint4 unit = values[i];
        if (is_missing[i]) to[first + i * kMmaThreads] = {~unit.x, ~unit.y, ~unit.z, ~unit.w};
        is_missing[i] &= !have_eight_arrived(unit);
      }
    } while (is_missing[0] | is_missing[1] | is_missing[2] | is_missing[3]);
  }
  __syncwarp();
}

// Called by one warp of every block, once that has all its rows. The last clears the buffer for the next launch.
__device__ inline void leave_handovers(const GemvArgs& args) {
  const int lane = threadIdx.x % 32;
  const uint32_t last = gridDim.x - 1;
  uint32_t earlier = 0;
  if (lane == 0) {
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(earlier)
                 : "l"(args.counter + 1), "r"(last)
                 : "memory");
  }
  if (__shfl_sync(kFullWarp, earlier, 0) != last) return;
#pragma unroll 4
  for (int unit = lane; unit < args.handed_units; unit += 32) args.handed[unit] = {};
}

}  // namespace lockstep::cuda
