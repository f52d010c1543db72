// The persistent fused GEMV: up to six consecutive matrices for up to 16 tokens, at the speed of memory. Separate
// launches would leave memory idle between matrices, and might put two blocks on one SM. The order of summation is that
// of GemmShape. There is one block on each SM, with four roles:
//   warps 0-11   multiply, and run the epilogue (gemv_warp.cuh)
//   warp 12      one thread stands for the block at grid barriers, and loads the inputs (gemv_ring.cuh)
//   warps 13-14  compute the inputs' RMSNorm scales
//   warp 15      one thread loads the weights of all matrices and never waits at a grid barrier (gemv_ring.cuh)
// Between matrices, warp 12 waits at kMatrixDone, passes the grid barrier, and lets the others go at kMatrixMayStart.
#pragma once

#include "backend/cuda/gemm/gemv_warp.cuh"
#include "backend/cuda/gemm/token_scales.cuh"

namespace lockstep::cuda {

inline constexpr int kDoneThreads = kMmaThreads + 32;
inline constexpr int kStartThreads = kDoneThreads + kScaleThreads;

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

__device__ inline bool has_items(const GemvMatrix& matrix) { return first_item(matrix) < matrix.plan.items; }
// Whether the block's warps meet before a matrix that is not the first.
__device__ inline bool takes_part(const GemvMatrix& matrix) { return matrix.grid_barrier > 0 || has_items(matrix); }

__device__ inline void start_matrices(const GemvArgs& args, const GemvHeader& header, uint32_t ring) {
  const bool leads = threadIdx.x % 32 == 0;
  Chunk chunk;
  allow_next_kernel();
#pragma unroll 1
  for (int number = 0; number < args.matrix_count; ++number) {
    const GemvMatrix& matrix = args.matrices[number];
    const bool loads = leads && !matrix.plan.is_native();
    const int k_part = first_part(matrix.plan, first_item(matrix));
    if (loads) prefetch_tensor_map(matrix.inputs);
    if (number == 0) {
      wait_for_previous_kernel();
    } else if (takes_part(matrix)) {
      const uint32_t arrivals = matrix.grid_barrier * gridDim.x;
      sync_threads(kMatrixDone, kDoneThreads);
      if (leads && arrivals > 0) wait_at_grid_barrier(args.counter, arrivals);
      __syncwarp();
      arrive_threads(kMatrixMayStart, kStartThreads);
    }
    // TMA is about to read what other blocks wrote with ordinary stores.
    if (loads && number > 0) asm volatile("fence.proxy.async.global;" ::: "memory");
    if (loads) produce_inputs(matrix, header, ring, k_part, chunk);
    __syncwarp();
  }
  if (leads && args.grid_barriers > 0) leave_grid_barriers(args.counter, args.grid_barriers);
}

__device__ inline void find_token_scales(const GemvArgs& args, GemvHeader& header, int warp) {
  constexpr int kWarpTokens = 32 / kScaleLanes;
  const int lane = threadIdx.x % 32;
  wait_for_previous_kernel();
#pragma unroll 1
  for (int number = 0; number < args.matrix_count; ++number) {
    const GemvMatrix& matrix = args.matrices[number];
    if (number > 0 && takes_part(matrix)) sync_threads(kMatrixMayStart, kStartThreads);
    if (!has_items(matrix)) continue;
#pragma unroll 1
    for (int first = warp * kWarpTokens; first < matrix.tokens; first += kGemvScaleWarps * kWarpTokens) {
      const int token = min(first + lane / kScaleLanes, matrix.tokens - 1);
      const float scale = token_scale_by_eight(matrix.token_scales, token);
      if (lane % kScaleLanes == 0) header.token_scales[token] = scale;
    }
    __syncwarp();
    arrive_threads(kSumsReady, kMmaThreads + kScaleThreads);
  }
}

template <int kTokenTiles, class NativeGemv>
__device__ void multiply_matrices(const GemvArgs& args, uint8_t* shared, int warp) {
  GemvCursors cursors;
#pragma unroll 1
  for (int number = 0; number < args.matrix_count; ++number) {
    const GemvMatrix& matrix = args.matrices[number];
    if (number > 0 && !takes_part(matrix)) {
      leave_stamp(matrix.stamp);
      continue;
    }
    if (number > 0) arrive_threads(kMatrixDone, kDoneThreads);
    GemvWarp<kTokenTiles, NativeGemv> part(args, matrix, shared, cursors, warp);
    if (number == 0) {
      wait_for_previous_kernel();
    } else {
      sync_threads(kMatrixMayStart, kStartThreads);
    }
    leave_stamp(matrix.stamp);
    part.run();
  }
}

// Half of an SM's registers, so that a block of attention, the delta rule or MoE fits beside this one.
inline constexpr int kGemvRegisters = 64;

template <int kTokenTiles, class NativeGemv>
__device__ void run_gemv(const GemvArgs& args) {
  extern __shared__ __align__(1024) uint8_t shared[];
  auto& header = *reinterpret_cast<GemvHeader*>(shared);
  const int warp = __shfl_sync(kFullWarp, threadIdx.x / 32, 0);
  if (threadIdx.x < kMaxStages + kMaxChunks) {
    const int chunk = static_cast<int>(threadIdx.x) - kMaxStages;
    barrier_init(shared_address(chunk < 0 ? &header.full[threadIdx.x] : &header.chunk_full[chunk]), 1);
    barrier_init(shared_address(chunk < 0 ? &header.empty[threadIdx.x] : &header.chunk_empty[chunk]), kMmaWarps);
    fence_async_proxy();
  }
  if (threadIdx.x == kMmaThreads) prefetch_tensor_map(args.matrices[0].weights);
  __syncthreads();
  if (warp < kMmaWarps) {
    multiply_matrices<kTokenTiles, NativeGemv>(args, shared, warp);
  } else if (warp == kMmaWarps) {
    start_matrices(args, header, shared_address(shared) + args.memory.inputs_offset);
  } else if (warp <= kMmaWarps + kGemvScaleWarps) {
    find_token_scales(args, header, warp - kMmaWarps - 1);
  } else if (threadIdx.x % 32 == 0) {
    produce_weights(args, header, shared_address(shared) + args.memory.ring_offset);
  }
}

}  // namespace lockstep::cuda
