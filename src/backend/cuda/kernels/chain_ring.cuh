// The ring through which one thread streams the weights of a whole chain.
#pragma once

#include "backend/cuda/kernels/product_arguments.h"
#include "backend/cuda/kernels/ptx.cuh"

namespace lockstep::cuda {

struct ChainHeader {
  uint64_t full[kMaxStages];
  uint64_t empty[kMaxStages];
  float token_scales[kNarrowTokens];
};
static_assert(sizeof(ChainHeader) <= kChainHeaderBytes);

__device__ inline int first_item(const ChainLink& link) {
  const int item = static_cast<int>(blockIdx.x) - link.first_block;
  return item < 0 ? item + static_cast<int>(gridDim.x) : item;
}

struct RingCursor {
  int slot = 0;
  uint32_t parity = 0;

  __device__ void advance(int slots) {
    const bool wraps = slot + 1 == slots;
    slot = wraps ? 0 : slot + 1;
    parity ^= wraps ? 1 : 0;
  }
};

// Weights depend on no kernel, so this never waits for one.
__device__ inline void stream_weights(const ChainArgs& args, ChainHeader& header, uint32_t ring) {
  const ChainMemory& memory = args.memory;
  const uint64_t policy = l2_policy(true);
  RingCursor cursor;
  // A barrier that was never used passes a wait for parity 1.
  RingCursor oldest{memory.slots - memory.in_flight, 1};
  for (int number = 0; number < args.link_count; ++number) {
    const ChainLink& link = args.links[number];
    const LinkPlan plan = link.plan;
    if (number + 1 < args.link_count) prefetch_tensor_map(args.links[number + 1].weights);
    for (int item = first_item(link); item < plan.items; item += gridDim.x) {
#pragma unroll 1
      for (int step = 0; step < plan.steps; ++step) {
        const uint32_t full = shared_address(&header.full[cursor.slot]);
        barrier_wait(shared_address(&header.full[oldest.slot]), oldest.parity);
        barrier_wait(shared_address(&header.empty[cursor.slot]), cursor.parity ^ 1);
        barrier_expect(full, plan.stage_bytes);
        tma_load(ring + cursor.slot * memory.slot_bytes, link.weights, full, policy, step * plan.step_units, 0,
                 item * plan.block_row_tiles);
        cursor.advance(memory.slots);
        oldest.advance(memory.slots);
      }
    }
  }
}

}  // namespace lockstep::cuda
