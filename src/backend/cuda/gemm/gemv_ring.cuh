// The producer of the fused GEMV: one thread loads all matrices' weights by TMA, through one ring of stages.
#pragma once

#include "backend/cuda/gemm/arguments.h"
#include "backend/cuda/runtime/ptx.cuh"

namespace lockstep::cuda {

struct GemvHeader {
  uint64_t full[kMaxStages];
  uint64_t empty[kMaxStages];
  float token_scales[kGemvTokens];
  float input_scales[kGemvTokens];  // of quantised inputs
};
static_assert(sizeof(GemvHeader) <= kGemvHeaderBytes);

__device__ inline int first_item(const GemvMatrix& matrix) {
  const int item = static_cast<int>(blockIdx.x) - matrix.first_block;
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
__device__ inline void produce_weights(const GemvArgs& args, GemvHeader& header, uint32_t ring) {
  const GemvMemory& memory = args.memory;
  const uint64_t policy = l2_policy(true);
  RingCursor cursor;
  for (int number = 0; number < args.matrix_count; ++number) {
    const GemvMatrix& matrix = args.matrices[number];
    const GemvPlan plan = matrix.plan;
    // Trails the cursor by the stages in flight. At first it names unused barriers, which pass a wait for parity 1.
    RingCursor oldest{cursor.slot - min(plan.in_flight, memory.slots), cursor.parity};
    if (oldest.slot < 0) oldest = {oldest.slot + memory.slots, oldest.parity ^ 1};
    if (number + 1 < args.matrix_count) prefetch_tensor_map(args.matrices[number + 1].weights);
    for (int item = first_item(matrix); item < plan.items; item += gridDim.x) {
#pragma unroll 1
      for (int step = 0; step < plan.steps; ++step) {
        const int row_tile = item * plan.block_row_tiles;
        const int3 at = plan.stage_blocks > 0 ? int3{0, row_tile, step * plan.stage_blocks}
                                              : int3{step * plan.step_units, 0, row_tile};
        const uint32_t full = shared_address(&header.full[cursor.slot]);
        barrier_wait(shared_address(&header.full[oldest.slot]), oldest.parity);
        barrier_wait(shared_address(&header.empty[cursor.slot]), cursor.parity ^ 1);
        barrier_expect(full, plan.stage_bytes);
        tma_load(ring + cursor.slot * memory.slot_bytes, matrix.weights, full, policy, at.x, at.y, at.z);
        cursor.advance(memory.slots);
        oldest.advance(memory.slots);
      }
    }
  }
}

}  // namespace lockstep::cuda
