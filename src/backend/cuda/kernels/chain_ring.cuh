// The ring through which one thread streams the weights of a whole chain. Stages differ in size from link to link.
#pragma once

#include "backend/cuda/kernels/product_arguments.h"
#include "backend/cuda/kernels/ptx.cuh"

namespace lockstep::cuda {

struct ChainHeader {
  uint64_t full[kChainStages];
  uint64_t empty[kChainStages];
  uint32_t starts[kChainStages];  // the producer's notes
  float token_scales[kNarrowTokens];
};
static_assert(sizeof(ChainHeader) <= kChainHeaderBytes);

__device__ inline int first_item(const ChainLink& link) {
  const int item = static_cast<int>(blockIdx.x) - link.first_block;
  return item < 0 ? item + static_cast<int>(gridDim.x) : item;
}

// Every warp walks the same stages, and so knows where each lies without being told.
class RingCursor {
 public:
  __device__ RingCursor(const ChainHeader& header, int ring_bytes)
      : barriers_(shared_address(&header)), ring_bytes_(ring_bytes) {}

  // Moves to the next stage. Returns how far its end lies beyond that of the last one.
  __device__ int advance(int stage_bytes) {
    const int bytes = round_up(stage_bytes, 128);
    const bool wraps = end_ + bytes > ring_bytes_;
    const int skipped = wraps ? ring_bytes_ - end_ : 0;
    offset_ = wraps ? 0 : end_;
    end_ = offset_ + bytes;
    ++stage_;
    return skipped + bytes;
  }

  __device__ uint32_t stage() const { return stage_; }
  __device__ int offset() const { return offset_; }
  __device__ uint32_t full(uint32_t stage) const { return barriers_ + stage % kChainStages * 8; }
  __device__ uint32_t empty(uint32_t stage) const { return full(stage) + kChainStages * 8; }
  __device__ static uint32_t parity(uint32_t stage) { return stage / kChainStages % 2; }

 private:
  const uint32_t barriers_;
  const int ring_bytes_;
  uint32_t stage_ = UINT32_MAX;
  int offset_ = 0;
  int end_ = 0;
};

// Weights depend on no kernel, so this never waits for one.
__device__ inline void stream_weights(const ChainArgs& args, ChainHeader& header, uint32_t ring) {
  const ChainMemory& memory = args.memory;
  const uint64_t policy = l2_policy(true);
  RingCursor cursor(header, memory.ring_bytes);
  uint32_t travelled = 0;
  uint32_t held = 0;     // the oldest stage not known to be released
  uint32_t pending = 0;  // the oldest stage not known to have arrived
  bool prefetched = memory.prefetch_bytes == 0;  // TUNING
  for (int number = 0; number < args.link_count; ++number) {
    const ChainLink& link = args.links[number];
    const LinkPlan plan = link.plan;
    const int row_units = plan.stage_slabs * slab_bytes(link.shape.packing) / 8;
    if (number + 1 < args.link_count) prefetch_tensor_map(args.links[number + 1].weights);
    for (int item = first_item(link); item < plan.items; item += gridDim.x) {
      for (int step = 0; step < plan.steps; ++step) {
        travelled += cursor.advance(plan.stage_bytes);
        const uint32_t stage = cursor.stage();
        const auto is_beyond = [&](uint32_t oldest, uint32_t bytes) {
          return oldest < stage &&
                 (stage - oldest >= kChainStages || travelled - header.starts[oldest % kChainStages] > bytes);
        };
        for (; is_beyond(pending, memory.in_flight_bytes); ++pending) barrier_wait(cursor.full(pending), cursor.parity(pending));
        if (!prefetched && is_beyond(held, memory.ring_bytes)) {  // TUNING
          prefetched = true;
          for (int s = step; s < min(plan.steps, step + memory.prefetch_bytes / plan.stage_bytes); ++s) {
            asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&link.weights), "r"(s * row_units), "r"(0), "r"(item * plan.block_row_tiles) : "memory");
          }
        }
        for (; is_beyond(held, memory.ring_bytes); ++held) barrier_wait(cursor.empty(held), cursor.parity(held));
        header.starts[stage % kChainStages] = travelled - round_up(plan.stage_bytes, 128);
        barrier_expect(cursor.full(stage), plan.stage_bytes);
        tma_load(ring + cursor.offset(), link.weights, cursor.full(stage), policy, step * row_units, 0,
                 item * plan.block_row_tiles);
      }
    }
  }
}

}  // namespace lockstep::cuda
