// What joins the warps of a grouped MoE kernel: a short queue of items, and a ring of stages with their operands.
#pragma once

#include "backend/cuda/moe/grouped_arguments.h"
#include "backend/cuda/runtime/arithmetic.cuh"
#include "backend/cuda/runtime/ptx.cuh"

namespace lockstep::cuda {

// One warp's position in the queue of items and in the ring of stages.
class GroupedPipeline {
 public:
  static constexpr int kGatherers = 64;
  static constexpr int kLoaders = kGatherers + 32;

  __device__ explicit GroupedPipeline(const GroupedArgs& args) : plan_(args.plan) {}

  // Called by the whole block.
  __device__ void initialize(int consumer_warps) const {
    GroupedHeader& shared = header();
    if (threadIdx.x < plan_.stages) {
      barrier_init(shared_address(&shared.full[threadIdx.x]), kLoaders + 1);
      barrier_init(shared_address(&shared.empty[threadIdx.x]), consumer_warps);
    }
    if (threadIdx.x < kQueuedItems) {
      barrier_init(shared_address(&shared.posted[threadIdx.x]), 1);
      barrier_init(shared_address(&shared.finished[threadIdx.x]), consumer_warps);
      shared.requested_stages = 0;
    }
    fence_async_proxy();
    __syncthreads();
  }

  __device__ static uint8_t* memory() {
    extern __shared__ __align__(1024) uint8_t grouped_shared[];
    return grouped_shared;
  }
  __device__ GroupedHeader& header() const { return *reinterpret_cast<GroupedHeader*>(memory() + plan_.header_offset); }
  template <class Scratch>
  __device__ Scratch& scratch() const {
    return *reinterpret_cast<Scratch*>(&header() + 1);
  }

  __device__ int slot() const { return slot_; }
  __device__ GroupedItem& item() const { return header().items[slot_]; }
  // Returns false at the end of the queue.
  __device__ bool wait_for_item() const {
    barrier_wait(shared_address(&header().posted[slot_]), slot_parity_);
    return item().tokens > 0;
  }
  // Called by a whole warp.
  __device__ bool is_finished() const {
    return __all_sync(kFullWarp, barrier_test(shared_address(&header().finished[slot_]), slot_parity_)) != 0;
  }
  __device__ void post_item() { leave_item(header().posted); }
  __device__ void finish_item() { leave_item(header().finished); }
  __device__ void next_item() {
    if (++slot_ < kQueuedItems) return;
    slot_ = 0;
    slot_parity_ ^= 1;
  }

  __device__ int stage() const { return stage_; }
  __device__ uint32_t inputs() const { return shared_address(memory()) + stage_ * plan_.input_stage_bytes; }
  __device__ uint8_t* weights() const {
    return memory() + plan_.stages * plan_.input_stage_bytes + stage_ * plan_.weight_stage_bytes;
  }
  __device__ uint32_t full() const { return shared_address(&header().full[stage_]); }
  __device__ uint32_t empty() const { return shared_address(&header().empty[stage_]); }
  __device__ void wait_until_full() const { barrier_wait(full(), parity_); }
  __device__ void wait_until_empty() const { barrier_wait(empty(), parity_ ^ 1); }
  __device__ void next_stage() {
    if (++stage_ < plan_.stages) return;
    stage_ = 0;
    parity_ ^= 1;
  }

 private:
  // The fence keeps the arrival from overtaking the warp's loads and stores.
  __device__ void leave_item(uint64_t* barriers) {
    asm volatile("fence.acq_rel.cta;" ::: "memory");
    __syncwarp();
    if (threadIdx.x % 32 == 0) barrier_arrive(shared_address(barriers + slot_));
    next_item();
  }

  const GroupedPlan& plan_;
  int slot_ = 0;
  uint32_t slot_parity_ = 0;
  int stage_ = 0;
  uint32_t parity_ = 0;
};

// A store that is predicated. The compiler would branch, and then wait for each of the loads before it in turn.
__device__ inline void store_if(bool is_live, void* to, uint4 bytes) {
  asm volatile("{.reg .pred live; setp.ne.b32 live, %0, 0; @live st.global.v4.b32 [%1], {%2, %3, %4, %5};}" ::"r"(
                   static_cast<int>(is_live)),
               "l"(to), "r"(bytes.x), "r"(bytes.y), "r"(bytes.z), "r"(bytes.w));
}

}  // namespace lockstep::cuda
