// What the phases of MoE decode share: a thread's place in the launch, and the block's shared memory.
#pragma once

#include "backend/cuda/moe/decode_arguments.h"
#include "backend/cuda/moe/exchange.cuh"
#include "backend/cuda/moe/warp_ring.cuh"
#include "backend/cuda/runtime/arithmetic.cuh"

namespace lockstep::cuda {

// Named barriers. They are not __syncthreads, because only some warps take part, from different places in the code.
// The last is the first of several: warpgroups each have their own.
enum MoeDecodeBarrier : uint8_t { kInputBarrier = 1, kLogitsBarrier, kInnerRowsBarrier };

template <class T>
__device__ T* shared_at(int offset) {
  return reinterpret_cast<T*>(dynamic_shared() + offset);
}

// The same thing in the expert that lies at `place`.
template <class T>
__device__ const T* at_place(const T* first, int place) {
  return first + int64_t{place} * (kPlaceBytes / sizeof(T));
}

// Keeps the compiler from putting off the computation of a value until after a wait.
template <class T>
__device__ T* settled(T* pointer) {
  asm volatile("" : "+l"(pointer));
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

// Adjacent row tiles of one of the token's experts.
struct TileRun {
  int choice = 0;
  int first_tile = 0;
  int tiles = 0;  // may be negative
};

struct ExpertBlock {
  __device__ explicit ExpertBlock(const MoeDecodeArgs& args) : args(args), plan(args.plan), shape(args.routing.shape) {}

  __device__ MoeDecodeHeader& header() const { return *shared_at<MoeDecodeHeader>(0); }
  __device__ uint32_t input_row() const { return shared_address(dynamic_shared()) + plan.inputs_offset; }
  __device__ bool is_last_warp() const { return warp == plan.warps - 1; }
  __device__ int first_down_tile() const { return blockIdx.x * plan.down_tiles; }
  __device__ int down_tiles() const { return min(plan.down_tiles, args.hidden / kTileRows - first_down_tile()); }
  __device__ const ExpertMatrix& up_of(int choice) const { return args.up[choice == shape.active ? 1 : 0]; }
  __device__ const ExpertMatrix& down_of(int choice) const { return args.down[choice == shape.active ? 1 : 0]; }

  __device__ uint8_t* exchange_half(int half) const { return args.exchange.halves + half * args.exchange.half_bytes; }
  __device__ int own_copy() const { return blockIdx.x & (plan.copies - 1); }
  // The router's, as [split-K part][logit].
  __device__ float* sent_sums(int copy) const {
    const int slot = blockIdx.y * plan.copies + copy;
    return reinterpret_cast<float*>(exchange_half(header().exchange_half) + slot * plan.exchange_bytes);
  }
  __device__ Bf16* sent_inner(int copy, int choice) const {
    return reinterpret_cast<Bf16*>(sent_sums(copy) + kMaxKParts * plan.logits) + choice * plan.inner_stride;
  }

  const MoeDecodeArgs& args;
  const ExpertSchedule& plan;
  const ExpertShape& shape;
  const int token = args.first_token + blockIdx.y;
  const int warp = __shfl_sync(kFullWarp, threadIdx.x / 32, 0);
  const int lane = threadIdx.x % 32;
};

}  // namespace lockstep::cuda
