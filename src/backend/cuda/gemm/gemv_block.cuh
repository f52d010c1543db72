// The persistent fused GEMV: up to six consecutive matrices for up to 16 tokens. Separate launches would leave memory
// idle between matrices, and might put two blocks on one SM. The order of summation is that of GemmShape. This kernel
// streams its inputs, and that of gemv_few_kernel.cu keeps them. There is one block on each SM, with four roles:
//   warps 0-11   multiply, and run the epilogue (gemv_warp.cuh)
//   warp 12      one thread stands for the block at grid barriers, and loads the inputs (gemv_ring.cuh)
//   warps 13-14  compute the inputs' RMSNorm scales
//   warp 15      one thread loads the weights of all matrices and never waits at a grid barrier (gemv_ring.cuh)
// Without TMA, all of warp 12 copies the inputs, and warps 15-18 copy the weights.
// Between matrices, warp 12 waits at kMatrixDone, passes the grid barrier, and lets the others go at kMatrixMayStart.
#pragma once

#include "backend/cuda/gemm/gemv_warp.cuh"
#include "backend/cuda/gemm/grid_barrier.cuh"
#include "backend/cuda/gemm/token_scales.cuh"

namespace lockstep::cuda {

inline constexpr int kDoneThreads = kMmaThreads + 32;
inline constexpr int kStartThreads = kDoneThreads + kScaleThreads;

__device__ inline bool has_items(const GemvMatrix& matrix) { return first_item(matrix) < matrix.plan.items; }
// Whether the block's warps meet before a matrix that is not the first.
__device__ inline bool takes_part(const GemvMatrix& matrix) { return matrix.grid_barrier > 0 || has_items(matrix); }

__device__ inline void start_matrices(const GemvArgs& args, GemvHeader& header) {
  const bool leads = threadIdx.x % 32 == 0;
  RingCursor cursor;
  allow_next_kernel();
#pragma unroll 1
  for (int number = 0; number < args.matrix_count; ++number) {
    const GemvMatrix& matrix = args.matrices[number];
    const bool loads = leads && !matrix.plan.is_native();
    const int k_part = first_part(matrix.plan, first_item(matrix));
    if (loads) prefetch_tensor_map(matrix.inputs);
    if (number == 0) {
      header.wait_for_start();
    } else if (takes_part(matrix)) {
      const uint32_t arrivals = matrix.grid_barrier * gridDim.x;
      sync_warps(kMatrixDone, kDoneThreads);
      if (leads && arrivals > 0) wait_at_grid_barrier(args.counter, arrivals);
      __syncwarp();
      arrive_warps(kMatrixMayStart, kStartThreads);
    }
    // TMA is about to read what other blocks wrote with ordinary stores.
    if (loads && number > 0) fence_global_async_proxy();
    if (threadIdx.x % 32 < kFillingLanes) produce_inputs(args.memory, matrix, header, k_part, cursor);
    __syncwarp();
  }
  finish_fills();
  if (leads && args.grid_barriers > 0) leave_grid_barriers(args.counter, args.grid_barriers);
}

__device__ inline void find_token_scales(const GemvArgs& args, GemvHeader& header, int warp) {
  constexpr int kWarpTokens = 32 / kScaleLanes;
  const int lane = threadIdx.x % 32;
  wait_for_previous_kernel();
#pragma unroll 1
  for (int number = 0; number < args.matrix_count; ++number) {
    const GemvMatrix& matrix = args.matrices[number];
    if (number > 0 && takes_part(matrix)) sync_warps(kMatrixMayStart, kStartThreads);
    if (!has_items(matrix)) continue;
#pragma unroll 1
    for (int first = warp * kWarpTokens; first < matrix.tokens; first += kGemvScaleWarps * kWarpTokens) {
      const int token = min(first + lane / kScaleLanes, matrix.tokens - 1);
      const float scale = token_scale_by_eight(matrix.token_scales, token);
      if (lane % kScaleLanes == 0) header.token_scales[token] = scale;
    }
    __syncwarp();
    arrive_warps(kSumsReady, kMmaThreads + kScaleThreads);
  }
}

template <int kTokenTiles, class NativeGemv, PackingSet kPackings>
__device__ void multiply_matrices(const GemvArgs& args, uint8_t* shared, int warp) {
  RingCursor stage;
#pragma unroll 1
  for (int number = 0; number < args.matrix_count; ++number) {
    const GemvMatrix& matrix = args.matrices[number];
    if (number > 0 && !takes_part(matrix)) {
      leave_stamp(matrix.stamp);
      continue;
    }
    if (number > 0) arrive_warps(kMatrixDone, kDoneThreads);
    GemvWarp<kTokenTiles, NativeGemv, kPackings> part(args, matrix, shared, stage, warp);
    if (number == 0) {
      wait_for_previous_kernel();
    } else {
      sync_warps(kMatrixMayStart, kStartThreads);
    }
    leave_stamp(matrix.stamp);
    part.run();
  }
}

template <int kTokenTiles, class NativeGemv, PackingSet kPackings>
__device__ void run_gemv(const GemvArgs& args) {
  extern __shared__ __align__(1024) uint8_t shared[];
  auto& header = *reinterpret_cast<GemvHeader*>(shared);
  const int warp = __shfl_sync(kFullWarp, threadIdx.x / 32, 0);
  if (threadIdx.x == kMmaThreads) prefetch_tensor_map(args.matrices[0].weights);
  if (threadIdx.x % 32 == 0) header.init(warp);
  __syncthreads();
  if (warp < kMmaWarps) {
    multiply_matrices<kTokenTiles, NativeGemv, kPackings>(args, shared, warp);
  } else if (warp == kMmaWarps) {
    start_matrices(args, header);
  } else if (warp <= kMmaWarps + kGemvScaleWarps) {
    find_token_scales(args, header, warp - kMmaWarps - 1);
  } else if (threadIdx.x % 32 < kFillingLanes) {
    produce_weights(args, header, shared_address(shared) + args.memory.ring_offset);
  }
}

}  // namespace lockstep::cuda
