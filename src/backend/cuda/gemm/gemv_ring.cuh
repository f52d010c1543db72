// The producers of the fused GEMV. One loads all matrices' weights, through one ring of stages. Another loads the
// inputs of several tokens, through a ring with as many slots. gemv_requests.cuh has their requests.
#pragma once

#include "backend/cuda/gemm/gemv_requests.cuh"
#include "backend/cuda/runtime/named_barriers.cuh"

namespace lockstep::cuda {

// Slot i of both rings is released at once.
struct RingBarriers {
  uint64_t full[kMaxStages];
  uint64_t inputs_full[kMaxStages];
  uint64_t empty[kMaxStages];
  alignas(16) volatile bool has_started;  // whether the previous kernel has ended

  // One thread of each warp calls this, because a warp's lanes would take their turns, at 40 ns a barrier.
  __device__ void init(int warp) {
    static_assert(kMaxStages == kGemvThreads / 32);
    if (kIsAmpere && warp >= kMaxStages) return;
    barrier_init(shared_address(&full[warp]), kWeightRequests);
    barrier_init(shared_address(&inputs_full[warp]), 1);
    barrier_init(shared_address(&empty[warp]), kMmaWarps);
    has_started = false;
    fence_async_proxy();
  }

  __device__ void wait_for_start() {
    wait_for_previous_kernel();
    has_started = true;
  }
};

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

  __device__ void skip(int stages, int slots) {
#pragma unroll 1
    for (slot += stages; slot >= slots; slot -= slots) parity ^= 1;
  }
};

// While the previous kernel runs, few stages are in flight. That kernel is bound by latency, and a full queue at the
// memory would delay each of its loads, those of its instructions too. Returns whether that may still be so.
__device__ inline bool yield_to_previous_kernel(const RingBarriers& barriers, RingCursor next) {
  constexpr int kEarlyStages = 2;
  if (next.parity != 0) return false;
  while (next.slot >= kEarlyStages && !barrier_test(shared_address(&barriers.full[next.slot - kEarlyStages]), 0)) {
    if (barriers.has_started) return false;
  }
  return true;
}

// Weights depend on no kernel, so this never waits for one.
__device__ inline void produce_weights(const GemvArgs& args, RingBarriers& barriers, uint32_t ring) {
  const GemvMemory& memory = args.memory;
  RingCursor cursor;
  bool is_early = !kIsAmpere;
  for (int number = 0; number < args.matrix_count; ++number) {
    const GemvMatrix& matrix = args.matrices[number];
    const GemvPlan plan = matrix.plan;
    // Trails the cursor by the stages in flight. At first it names unused barriers, which pass a wait for parity 1.
    RingCursor oldest{cursor.slot - plan.in_flight, cursor.parity};
    if (oldest.slot < 0) oldest = {oldest.slot + memory.slots, oldest.parity ^ 1};
    if (number + 1 < args.matrix_count) prefetch_tensor_map(args.matrices[number + 1].weights);
    for (int item = first_item(matrix); item < plan.items; item += gridDim.x) {
      WeightRequest request(matrix, plan, item);
#pragma unroll 1
      for (int step = 0; step < plan.steps; ++step) {
        const uint32_t full = shared_address(&barriers.full[cursor.slot]);
        is_early = is_early && yield_to_previous_kernel(barriers, cursor);
        barrier_wait(shared_address(&barriers.full[oldest.slot]), oldest.parity);
        barrier_wait(shared_address(&barriers.empty[cursor.slot]), cursor.parity ^ 1);
        request.fill_next(ring + cursor.slot * memory.slot_bytes, full);
        cursor.advance(memory.slots);
        oldest.advance(memory.slots);
      }
    }
  }
  finish_fills();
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
      if (!kIsAmpere && plan.is_native()) {
        barrier_arrive(full);
        continue;
      }
      barrier_wait(shared_address(&barriers.empty[cursor.slot]), cursor.parity ^ 1);
      fill_inputs(matrix, plan, k_part, step, ring + cursor.slot * memory.input_slot_bytes, full);
    }
  }
}

}  // namespace lockstep::cuda
