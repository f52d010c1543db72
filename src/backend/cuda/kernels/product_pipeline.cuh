// The ring of shared-memory stages through which TMA feeds both product kernels.
#pragma once

#include "backend/cuda/kernels/arguments.h"
#include "backend/cuda/kernels/ptx.cuh"

namespace lockstep::cuda {

// One work item: a tile of rows and tokens, and which of its splits.
struct ProductItem {
  int first_row_tile;
  int first_token;
  int split;

  // Neighbouring blocks take the same weights, so that they come from memory once.
  __device__ ProductItem(const ProductPlan& plan, int index)
      : first_row_tile(index / plan.token_tiles / plan.splits * plan.block_row_tiles),
        first_token(index % plan.token_tiles * plan.tile_tokens),
        split(index / plan.token_tiles % plan.splits) {}
};

class ProductPipeline {
 public:
  __device__ ProductPipeline(const ProductPlan& plan, uint8_t* shared)
      : plan_(plan),
        shared_(shared),
        weights_(plan.stages * plan.input_stage_bytes + plan.epilogue_bytes),
        full_(shared_address(shared) + plan.shared_bytes - kBarrierBytes) {}

  // Called by the whole block.
  __device__ void initialize(int consumer_warps) {
    if (threadIdx.x < plan_.stages) {
      barrier_init(full_ + 8 * threadIdx.x, 1);
      barrier_init(empty(threadIdx.x), consumer_warps);
      fence_async_proxy();
    }
    __syncthreads();
  }

  __device__ uint8_t* epilogue() const { return shared_ + plan_.stages * plan_.input_stage_bytes; }
  __device__ float* token_scales() const {
    return reinterpret_cast<float*>(shared_ + plan_.shared_bytes - kBarrierBytes - kTokenScaleBytes);
  }

  __device__ int stage() const { return stage_; }
  __device__ uint32_t inputs() const { return shared_address(shared_) + stage_ * plan_.input_stage_bytes; }
  __device__ const uint8_t* weights() const { return shared_ + weights_ + stage_ * plan_.weight_stage_bytes; }
  __device__ uint32_t full() const { return full_ + 8 * stage_; }
  __device__ void wait_until_full() const { barrier_wait(full(), parity_); }
  // One lane per consumer warp.
  __device__ void release(int stage) const { barrier_arrive(empty(stage)); }

  __device__ void advance() {
    if (++stage_ == plan_.stages) {
      stage_ = 0;
      parity_ ^= 1;
    }
  }

  // The producer thread's whole job. The first stages' weights are requested before the previous kernel has ended.
  template <class LoadWeights, class LoadInputs>
  __device__ void produce(int steps, Overlap overlap, LoadWeights load_weights, LoadInputs load_inputs) {
    int early = 0;
    for (int index = blockIdx.x; index < plan_.items && early < plan_.stages; index += gridDim.x) {
      const ProductItem item(plan_, index);
      for (int step = 0; step < steps && early < plan_.stages; ++step) {
        stage_ = early++;
        barrier_expect(full(), plan_.stage_transfer_bytes);
        load_weights(item, step);
      }
    }
    stage_ = 0;
    const int items = ceil_div(plan_.items - static_cast<int>(blockIdx.x), static_cast<int>(gridDim.x));
    int until_next_kernel = overlap == Overlap::kNone ? items * steps - plan_.lead_stages : 0;
    if (plan_.trigger_early && until_next_kernel <= early && overlap != Overlap::kLeads) allow_next_kernel();
    if (overlap != Overlap::kFollows) wait_for_previous_kernel();
    if (until_next_kernel <= 0) allow_next_kernel();
    for (int index = blockIdx.x; index < plan_.items; index += gridDim.x) {
      const ProductItem item(plan_, index);
      for (int step = 0; step < steps; ++step, advance()) {
        if (early > 0) {
          --early;
        } else {
          barrier_wait(empty(stage_), parity_ ^ 1);
          barrier_expect(full(), plan_.stage_transfer_bytes);
          load_weights(item, step);
        }
        load_inputs(item, step);
        if (--until_next_kernel == 0) allow_next_kernel();
      }
    }
  }

 private:
  __device__ uint32_t empty(int stage) const { return full_ + 8 * (kMaxStages + stage); }

  const ProductPlan& plan_;
  uint8_t* const shared_;
  const int weights_;
  const uint32_t full_;
  int stage_ = 0;
  uint32_t parity_ = 0;
};

}  // namespace lockstep::cuda
