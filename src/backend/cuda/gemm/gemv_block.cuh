// A chain of products for few tokens, at the speed of memory. Separate launches would idle memory between products,
// and may put two blocks on one multiprocessor. A block is twelve warps that multiply, three that make the token
// scales, of which the first also meets the other blocks, and one that streams the weights.
#pragma once

#include "backend/cuda/gemm/gemv_warp.cuh"

namespace lockstep::cuda {

// All blocks are resident, unless MPS has given their multiprocessors to another such kernel; then this gives up.
__device__ inline void meet_other_blocks(int32_t* counter, uint32_t arrivals) {
  constexpr int kMostPolls = 1 << 25;
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
  uint32_t arrived;
  int polls = 0;
  do {
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(arrived) : "l"(counter) : "memory");
    if (++polls == kMostPolls) __trap();
  } while (arrived < arrivals);
}

// The last block to leave wraps the counter to zero.
__device__ inline void leave_meetings(int32_t* counter, int meetings) {
  asm volatile("red.relaxed.gpu.global.inc.u32 [%0], %1;" ::"l"(counter), "r"((meetings + 1) * gridDim.x - 1)
               : "memory");
}

__device__ inline void start_links(const ChainArgs& args, ChainHeader& header, int warp) {
  const int lane = threadIdx.x % 32;
  wait_for_previous_kernel();
  allow_next_kernel();
#pragma unroll 1
  for (int number = 0; number < args.link_count; ++number) {
    const ChainLink& link = args.links[number];
    if (number > 0) {
      const uint32_t arrivals = link.meeting * gridDim.x;
      sync_threads(kLinkDone, kProductThreads + kScaleThreads);
      if (warp == 0 && lane == 0 && arrivals > 0) meet_other_blocks(args.counter, arrivals);
      __syncwarp();
      sync_threads(kLinkMayStart, kProductThreads + kScaleThreads);
    }
    if (number + 1 == args.link_count && args.meetings > 0 && threadIdx.x == kProductThreads) {
      leave_meetings(args.counter, args.meetings);
    }
    leave_stamp(link.stamp, kProductThreads);
    if (first_item(link) >= link.plan.items) continue;
    for (int token = warp; token < link.tokens; token += kChainScaleWarps) {
      const float scale = token_scale(link.token_scales, token, lane);
      if (lane == 0) header.token_scales[token] = scale;
    }
    __syncwarp();
    arrive_threads(kSumsReady, kProductThreads + kScaleThreads);
  }
}

template <class NativeLink>
__device__ void multiply_links(const ChainArgs& args, uint8_t* shared, int warp) {
  RingCursor cursor;
#pragma unroll 1
  for (int number = 0; number < args.link_count; ++number) {
    const ChainLink& link = args.links[number];
    LinkWarp<NativeLink> part(args, link, shared, cursor, warp);
    if (number == 0) {
      wait_for_previous_kernel();
    } else {
      sync_threads(kLinkMayStart, kProductThreads + kScaleThreads);
    }
    part.run();
    if (number + 1 < args.link_count) sync_threads(kLinkDone, kProductThreads + kScaleThreads);
  }
}

// With so few registers, a block fits beside one of attention or the delta rule.
inline constexpr int kChainRegisters = 64;

template <class NativeLink>
__device__ void run_chain(const ChainArgs& args) {
  extern __shared__ __align__(1024) uint8_t shared[];
  auto& header = *reinterpret_cast<ChainHeader*>(shared);
  const int warp = __shfl_sync(kFullWarp, threadIdx.x / 32, 0);
  if (threadIdx.x < kMaxStages) {
    barrier_init(shared_address(&header.full[threadIdx.x]), 1);
    barrier_init(shared_address(&header.empty[threadIdx.x]), kNarrowWarps);
    fence_async_proxy();
  }
  if (threadIdx.x == kProductThreads) prefetch_tensor_map(args.links[0].weights);
  __syncthreads();
  if (warp < kNarrowWarps) {
    multiply_links<NativeLink>(args, shared, warp);
  } else if (warp < kNarrowWarps + kChainScaleWarps) {
    start_links(args, header, warp - kNarrowWarps);
  } else if (threadIdx.x % 32 == 0) {
    stream_weights(args, header, shared_address(shared) + args.memory.ring_offset);
  }
}

}  // namespace lockstep::cuda
