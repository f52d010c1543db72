// Named barriers for warps whose lanes all come together. One sync_threads anywhere in a kernel makes ptxas guard all
// its loops and shuffles against divergence, which these do not.
#pragma once

namespace lockstep::cuda {

__device__ inline void sync_warps(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

__device__ inline void arrive_warps(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

}  // namespace lockstep::cuda
