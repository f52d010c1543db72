// The persistent fused GEMV: up to six consecutive matrices for up to 8 tokens, at the speed of memory. Separate
// launches would leave memory idle between matrices, and might put two blocks on one SM. The order of summation is that
// of GemmShape. There is one block on each SM, with three roles:
//   warps 0-11   multiply, and run the epilogue (gemv_warp.cuh)
//   warps 12-14  compute the inputs' RMSNorm scales; one of their threads stands for the block at grid barriers
//   warp 15      one thread loads the weights of all matrices and never waits at a grid barrier (gemv_ring.cuh)
// Between matrices: all sync at kMatrixDone, that thread passes the grid barrier, and all sync at kMatrixMayStart.
#pragma once

#include "backend/cuda/gemm/gemv_warp.cuh"

namespace lockstep::cuda {

// The counter only grows, so barrier n waits for n * blocks arrivals. All blocks must be resident. Under MPS another
// process's kernel may hold their SMs, and then this traps rather than hang.
__device__ inline void wait_at_grid_barrier(int32_t* counter, uint32_t arrivals) {
  constexpr int kMostPolls = 1 << 25;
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

__device__ inline void start_matrices(const GemvArgs& args, GemvHeader& header, int warp) {
  const int lane = threadIdx.x % 32;
  wait_for_previous_kernel();
  allow_next_kernel();
#pragma unroll 1
  for (int number = 0; number < args.matrix_count; ++number) {
    const GemvMatrix& matrix = args.matrices[number];
    if (number > 0) {
      const uint32_t arrivals = matrix.grid_barrier * gridDim.x;
      sync_threads(kMatrixDone, kMmaThreads + kScaleThreads);
      if (warp == 0 && lane == 0 && arrivals > 0) wait_at_grid_barrier(args.counter, arrivals);
      __syncwarp();
      sync_threads(kMatrixMayStart, kMmaThreads + kScaleThreads);
    }
    if (number + 1 == args.matrix_count && args.grid_barriers > 0 && threadIdx.x == kMmaThreads) {
      leave_grid_barriers(args.counter, args.grid_barriers);
    }
    leave_stamp(matrix.stamp, kMmaThreads);
    if (first_item(matrix) >= matrix.plan.items) continue;
    for (int token = warp; token < matrix.tokens; token += kGemvScaleWarps) {
      const float scale = token_scale(matrix.token_scales, token, lane);
      if (lane == 0) header.token_scales[token] = scale;
    }
    __syncwarp();
    arrive_threads(kSumsReady, kMmaThreads + kScaleThreads);
  }
}

template <class NativeGemv>
__device__ void multiply_matrices(const GemvArgs& args, uint8_t* shared, int warp) {
  RingCursor cursor;
#pragma unroll 1
  for (int number = 0; number < args.matrix_count; ++number) {
    const GemvMatrix& matrix = args.matrices[number];
    GemvWarp<NativeGemv> part(args, matrix, shared, cursor, warp);
    if (number == 0) {
      wait_for_previous_kernel();
    } else {
      sync_threads(kMatrixMayStart, kMmaThreads + kScaleThreads);
    }
    part.run();
    if (number + 1 < args.matrix_count) sync_threads(kMatrixDone, kMmaThreads + kScaleThreads);
  }
}

// Half of an SM's registers, so that a block of attention, the delta rule or MoE fits beside this one.
inline constexpr int kGemvRegisters = 64;

template <class NativeGemv>
__device__ void run_gemv(const GemvArgs& args) {
  extern __shared__ __align__(1024) uint8_t shared[];
  auto& header = *reinterpret_cast<GemvHeader*>(shared);
  const int warp = __shfl_sync(kFullWarp, threadIdx.x / 32, 0);
  if (threadIdx.x < kMaxStages) {
    barrier_init(shared_address(&header.full[threadIdx.x]), 1);
    barrier_init(shared_address(&header.empty[threadIdx.x]), kMmaWarps);
    fence_async_proxy();
  }
  if (threadIdx.x == kMmaThreads) prefetch_tensor_map(args.matrices[0].weights);
  __syncthreads();
  if (warp < kMmaWarps) {
    multiply_matrices<NativeGemv>(args, shared, warp);
  } else if (warp < kMmaWarps + kGemvScaleWarps) {
    start_matrices(args, header, warp - kMmaWarps);
  } else if (threadIdx.x % 32 == 0) {
    produce_weights(args, header, shared_address(shared) + args.memory.ring_offset);
  }
}

}  // namespace lockstep::cuda
