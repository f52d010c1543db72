// The barrier between dependent matrices of a fused GEMV. One thread stands for each block.
#pragma once

#include "backend/cuda/moe/exchange.cuh"

namespace lockstep::cuda {

// The counter only grows, so barrier n waits for n * blocks arrivals. All blocks must be resident. Under MPS another
// process's kernel may hold their SMs, and then this traps rather than hang.
__device__ inline void wait_at_grid_barrier(int32_t* counter, uint32_t arrivals) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
  uint32_t arrived;
  int polls = 0;
  do {
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(arrived) : "l"(counter) : "memory");
    if (++polls == kMostPolls) __trap();
  } while (arrived < arrivals);
}

// Each block adds one more on leaving, and the last wraps the counter to zero for the next launch.
__device__ inline void leave_grid_barriers(int32_t* counter, int grid_barriers) {
  asm volatile("red.relaxed.gpu.global.inc.u32 [%0], %1;" ::"l"(counter), "r"((grid_barriers + 1) * gridDim.x - 1)
               : "memory");
}

}  // namespace lockstep::cuda
