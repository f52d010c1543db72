// The producers of the fused GEMV. One thread loads all matrices' weights by TMA, through one ring of stages. Another
// loads their inputs, through a ring of chunks.
#pragma once

#include "backend/cuda/gemm/gemv_arguments.h"
#include "backend/cuda/runtime/ptx.cuh"

namespace lockstep::cuda {

struct alignas(16) GemvRows {
  RowTerms terms[kTileRows];
  float norm_weights[kTileRows];
};

struct GemvHeader {
  uint64_t full[kMaxStages];
  uint64_t empty[kMaxStages];
  uint64_t chunk_full[kMaxChunks];
  uint64_t chunk_empty[kMaxChunks];
  float token_scales[2 * kTokenTile];
  float input_scales[2 * kTokenTile];  // of quantised inputs
  GemvRows rows[kMmaWarps];
};
static_assert(sizeof(GemvHeader) <= kGemvHeaderBytes);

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
};

// Each matrix cuts the inputs' memory into slots of its own size. So barriers belong to no slot: the chunks of a whole
// launch are numbered, and take them in turn.
struct Chunk {
  int number = 0;

  __device__ uint32_t full(const GemvHeader& header) const {
    return shared_address(&header.chunk_full[number & (kMaxChunks - 1)]);
  }
  __device__ uint32_t empty(const GemvHeader& header) const {
    return shared_address(&header.chunk_empty[number & (kMaxChunks - 1)]);
  }
  __device__ uint32_t parity() const { return static_cast<uint32_t>(number) / kMaxChunks % 2; }
};

// The TMA coordinates of an item's first stage. Later ones move along x or, for native FP8, along z.
__device__ inline int3 first_stage(const GemvPlan& plan, int item) {
  const int k_part = first_part(plan, item);
  const int row_tile = (item - k_part) * plan.block_row_tiles;
  return plan.is_native() ? int3{0, row_tile, 0} : int3{0, k_part, row_tile};
}

// Weights depend on no kernel, so this never waits for one.
__device__ inline void produce_weights(const GemvArgs& args, GemvHeader& header, uint32_t ring) {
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

// The inputs of one matrix, again for each item. The block must have finished the matrix before.
__device__ inline void produce_inputs(const GemvMatrix& matrix, const GemvHeader& header, uint32_t ring, int k_part,
                                      Chunk& chunk) {
  const GemvPlan& plan = matrix.plan;
  const uint64_t policy = l2_policy(false);
  const int first = chunk.number;
  RingCursor cursor;
  for (int item = first_item(matrix); item < plan.items; item += gridDim.x) {
#pragma unroll 1
    for (int index = 0; index < plan.chunks; ++index, ++chunk.number) {
      const Chunk replaced{chunk.number - plan.chunk_slots};
      if (replaced.number >= first) barrier_wait(replaced.empty(header), replaced.parity());
      barrier_expect(chunk.full(header), plan.chunk_bytes);
      tma_load(ring + cursor.slot * plan.chunk_slot_bytes, matrix.inputs, chunk.full(header), policy,
               index * plan.chunk_columns / 4, 0, k_part);
      cursor.advance(plan.chunk_slots);
    }
  }
}

}  // namespace lockstep::cuda
