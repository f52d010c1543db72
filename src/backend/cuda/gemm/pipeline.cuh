// The producer-consumer ring of the mma.sync GEMM. One thread fills stages by TMA, each with some columns of
// the weights and of the inputs. Consumer warps wait at a stage's "full" barrier and arrive at its "empty" one.
#pragma once

#include "backend/cuda/gemm/arguments.h"
#include "backend/cuda/runtime/ptx.cuh"

namespace lockstep::cuda {

// One work item: a tile of weight rows and tokens, and in a grouped GEMM its expert's place.
struct GemmItem {
  int first_row_tile;
  int first_token;
  int end_token;
  int place = 0;

  // For a grouped GEMM, routing decides the count, so call this only after the wait for the previous kernel.
  __device__ static int count(const GemmArgs& args) {
    return args.groups.tiles != nullptr ? *args.groups.count * args.plan.row_blocks : args.plan.items;
  }

  __device__ GemmItem(const GemmArgs& args, int index) {
    const GemmPlan& plan = args.plan;
    if (args.groups.tiles != nullptr) {
      const ExpertTile tile = args.groups.tiles[index / plan.row_blocks];
      first_row_tile = index % plan.row_blocks * plan.block_row_tiles;
      first_token = tile.first_row;
      end_token = tile.end_row;
      place = tile.place;
    } else {
      // Neighbouring blocks take the same weights, so that they come from memory once.
      first_row_tile = index / plan.token_tiles * plan.block_row_tiles;
      first_token = index % plan.token_tiles * plan.tile_tokens;
      end_token = min(args.tokens, first_token + plan.tile_tokens);
    }
  }
};

class GemmPipeline {
 public:
  __device__ GemmPipeline(const GemmArgs& args, uint8_t* shared)
      : args_(args),
        plan_(args.plan),
        shared_(shared),
        weights_(plan_.stages * plan_.input_stage_bytes + plan_.epilogue_bytes),
        full_(shared_address(shared) + plan_.shared_bytes - kBarrierBytes) {}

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
  // Counts one arrival for each consumer warp.
  __device__ uint32_t empty(int stage) const { return full_ + 8 * (kMaxStages + stage); }

  __device__ void advance() {
    if (++stage_ == plan_.stages) {
      stage_ = 0;
      parity_ ^= 1;
    }
  }

  // The producer thread's whole job: `steps` stages of `stage_tiles` for each item. The first stages' weights are
  // requested before the previous kernel has ended.
  __device__ void produce(int steps, int stage_tiles, int weight_tile_bytes) {
    prefetch_tensor_map(args_.inputs);
    const bool grouped = args_.groups.tiles != nullptr;
    const uint64_t policy = l2_policy(plan_.token_tiles == 1 && !grouped);
    const auto load_weights = [&](const GemmItem& item, int step) {
      barrier_expect(full(), plan_.stage_transfer_bytes);
      tma_load(shared_address(weights()), args_.weights, full(), policy, step * stage_tiles * (weight_tile_bytes / 8),
               grouped ? item.first_row_tile : 0, grouped ? item.place : item.first_row_tile);
    };
    int early = 0;
    for (int index = blockIdx.x; index < plan_.items && early < plan_.stages; index += gridDim.x) {
      const GemmItem item(args_, index);
      for (int step = 0; step < steps && early < plan_.stages; ++step) {
        stage_ = early++;
        load_weights(item, step);
      }
    }
    stage_ = 0;
    wait_for_previous_kernel();
    const int items = GemmItem::count(args_);
    const int own_items = ceil_div(items - static_cast<int>(blockIdx.x), static_cast<int>(gridDim.x));
    int until_next_kernel = own_items * steps - plan_.lead_stages;
    if (until_next_kernel <= 0) allow_next_kernel();
    for (int index = blockIdx.x; index < items; index += gridDim.x) {
      const GemmItem item(args_, index);
      for (int step = 0; step < steps; ++step, advance()) {
        if (early > 0) {
          --early;
        } else {
          barrier_wait(empty(stage_), parity_ ^ 1);
          load_weights(item, step);
        }
        tma_load(inputs(), args_.inputs, full(), 0, item.first_token, step * stage_tiles, 0);
        if (--until_next_kernel == 0) allow_next_kernel();
      }
    }
  }

 private:
  const GemmArgs& args_;
  const GemmPlan& plan_;
  uint8_t* const shared_;
  const int weights_;
  const uint32_t full_;
  int stage_ = 0;
  uint32_t parity_ = 0;
};

}  // namespace lockstep::cuda
