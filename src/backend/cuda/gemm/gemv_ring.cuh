// The producers of the fused GEMV. One thread loads all matrices' weights by TMA, through one ring of stages. Another
// loads the inputs of several tokens, through a ring with as many slots.
#pragma once

#include "backend/cuda/gemm/gemv_arguments.h"
#include "backend/cuda/runtime/named_barriers.cuh"
#include "backend/cuda/runtime/ptx.cuh"

namespace lockstep::cuda {

// Slot i of both rings is released at once.
struct RingBarriers {
  uint64_t full[kMaxStages];
  uint64_t inputs_full[kMaxStages];
  uint64_t empty[kMaxStages];

  // One thread of each warp calls this, because a warp's lanes would take their turns, at 40 ns a barrier.
  __device__ void init(int warp) {
    static_assert(kMaxStages == kGemvThreads / 32);
    barrier_init(shared_address(&full[warp]), 1);
    barrier_init(shared_address(&inputs_full[warp]), 1);
    barrier_init(shared_address(&empty[warp]), kMmaWarps);
    fence_async_proxy();
  }
};

// A warp's row tile among those of an item, and its split-K part.
__device__ inline int block_tile_of(const GemvPlan& plan, int warp) { return warp * plan.warp_to_tile >> 8; }
__device__ inline int k_part_of(const GemvMatrix& matrix, int warp) {
  return warp - block_tile_of(matrix.plan, warp) * matrix.shape.k_parts;
}

__device__ inline int first_item(const GemvMatrix& matrix) {
  const int item = static_cast<int>(blockIdx.x) - matrix.first_block;
  return item < 0 ? item + static_cast<int>(gridDim.x) : item;
}

// The first split-K part that an item's block multiplies.
__device__ inline int first_part(const GemvPlan& plan, int item) { return plan.traders > 1 ? item % plan.traders : 0; }

struct RingCursor {
  int slot = 0;
  uint32_t parity = 0;

  __device__ void advance(int slots) {
    const bool wraps = slot + 1 == slots;
    slot = wraps ? 0 : slot + 1;
    parity ^= wraps ? 1 : 0;
  }

  __device__ void skip(int stages, int slots) {
#pragma unroll 1
    for (slot += stages; slot >= slots; slot -= slots) parity ^= 1;
  }
};

// The TMA coordinates of an item's first stage. Later ones move along x or, for native FP8, along z.
__device__ inline int3 first_stage(const GemvPlan& plan, int item) {
  const int k_part = first_part(plan, item);
  const int row_tile = (item - k_part) * plan.block_row_tiles;
  return plan.is_native() ? int3{0, row_tile, 0} : int3{0, k_part, row_tile};
}

// Weights depend on no kernel, so this never waits for one.
__device__ inline void produce_weights(const GemvArgs& args, RingBarriers& barriers, uint32_t ring) {
  const GemvMemory& memory = args.memory;
  const uint64_t policy = l2_policy(true);
  RingCursor cursor;
  for (int number = 0; number < args.matrix_count; ++number) {
    const GemvMatrix& matrix = args.matrices[number];
    const GemvPlan plan = matrix.plan;
    // Trails the cursor by the stages in flight. At first it names unused barriers, which pass a wait for parity 1.
    RingCursor oldest{cursor.slot - plan.in_flight, cursor.parity};
    if (oldest.slot < 0) oldest = {oldest.slot + memory.slots, oldest.parity ^ 1};
    if (number + 1 < args.matrix_count) prefetch_tensor_map(args.matrices[number + 1].weights);
    for (int item = first_item(matrix); item < plan.items; item += gridDim.x) {
      int3 at = first_stage(plan, item);
#pragma unroll 1
      for (int step = 0; step < plan.steps; ++step, at.x += plan.step_units, at.z += plan.stage_blocks) {
        const uint32_t full = shared_address(&barriers.full[cursor.slot]);
        barrier_wait(shared_address(&barriers.full[oldest.slot]), oldest.parity);
        barrier_wait(shared_address(&barriers.empty[cursor.slot]), cursor.parity ^ 1);
        barrier_expect(full, plan.stage_bytes);
        tma_load(ring + cursor.slot * memory.slot_bytes, matrix.weights, full, policy, at.x, at.y, at.z);
        cursor.advance(memory.slots);
        oldest.advance(memory.slots);
      }
    }
  }
}

// The inputs of one matrix, again for each item. The block must have finished the matrix before.
__device__ inline void produce_inputs(const GemvMemory& memory, const GemvMatrix& matrix, RingBarriers& barriers,
                                      int k_part, RingCursor& cursor) {
  const GemvPlan plan = matrix.plan;
  const uint32_t ring = shared_address(&barriers) + memory.inputs_offset;
  for (int item = first_item(matrix); item < plan.items; item += gridDim.x) {
#pragma unroll 1
    for (int step = 0; step < plan.steps; ++step, cursor.advance(memory.slots)) {
      const uint32_t full = shared_address(&barriers.inputs_full[cursor.slot]);
      // Nothing waits for a native matrix's phases, but they must keep step with those of the weights.
      if (plan.is_native()) {
        barrier_arrive(full);
        continue;
      }
      barrier_wait(shared_address(&barriers.empty[cursor.slot]), cursor.parity ^ 1);
      barrier_expect(full, plan.input_stage_bytes);
      tma_load(ring + cursor.slot * memory.input_slot_bytes, matrix.inputs, full, 0, 0, step * plan.stage_tiles,
               k_part);
    }
  }
}

}  // namespace lockstep::cuda
