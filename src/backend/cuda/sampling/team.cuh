// The blocks that share a row of logits. Where there are clusters they are one, and reach into each other's shared
// memory. Elsewhere that memory lies in a global buffer and they meet at a counter, so all must be resident at once.
#pragma once

#include <cooperative_groups.h>

#include "backend/cuda/moe/exchange.cuh"
#include "backend/cuda/sampling/arguments.h"

namespace lockstep::cuda {

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 900

class RowTeam {
 public:
  __device__ explicit RowTeam(const SampleArgs& /*args*/) {}

  // The block's memory that the others can reach. A kernel has one such struct.
  template <class Memory>
  __device__ Memory& memory() const {
    __shared__ Memory own;
    return own;
  }

  // The same place in the memory of another block.
  template <class T>
  __device__ T* in_block(T* own, int block) const {
    return cooperative_groups::this_cluster().map_shared_rank(own, block);
  }

  // Both are called by all threads of the team, and the second last of all.
  __device__ void sync() { cooperative_groups::this_cluster().sync(); }
  __device__ void leave() const {}
};

#else

// The counter runs through twice the number of blocks, so one of its bits flips each time that all have arrived.
class RowTeam {
 public:
  __device__ explicit RowTeam(const SampleArgs& args) : args_(args) {}

  template <class Memory>
  __device__ Memory& memory() const {
    static_assert(sizeof(Memory) <= kTeamBlockBytes);
    return *reinterpret_cast<Memory*>(args_.team_memory + (blockIdx.y * gridDim.x + blockIdx.x) * kTeamBlockBytes);
  }

  template <class T>
  __device__ T* in_block(T* own, int block) const {
    return reinterpret_cast<T*>(reinterpret_cast<char*>(own) +
                                (block - static_cast<int>(blockIdx.x)) * kTeamBlockBytes);
  }

  __device__ void sync() {
    phase_ ^= gridDim.x;
    __syncthreads();
    if (threadIdx.x == 0) {
      arrive();
      uint32_t count;
      int polls = 0;
      do {
        asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(counter()) : "memory");
        if (++polls == kMostPolls) __trap();
      } while ((count & gridDim.x) != phase_);
    }
    __syncthreads();
  }

  // Leaves the counter zero for the next launch.
  __device__ void leave() const {
    if (threadIdx.x == 0 && phase_ != 0) arrive();
  }

 private:
  __device__ int32_t* counter() const { return args_.team_counters + blockIdx.y; }
  __device__ void arrive() const {
    asm volatile("red.release.gpu.global.inc.u32 [%0], %1;" ::"l"(counter()), "r"(2 * gridDim.x - 1) : "memory");
  }

  const SampleArgs& args_;
  uint32_t phase_ = 0;
};

#endif

}  // namespace lockstep::cuda
