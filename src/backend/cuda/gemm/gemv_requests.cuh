// What the fused GEMV's producers ask for. With TMA a stage is one box of a tensor map. Without it, warps copy the same
// bytes to the same places, and write the same zeros for whatever lies beyond the matrix or its split-K part.
#pragma once

#include <type_traits>

#include "backend/cuda/gemm/gemv_arguments.h"
#include "backend/cuda/runtime/stage_fill.cuh"

namespace lockstep::cuda {

// The fills that make up a stage of weights.
inline constexpr int kWeightRequests = kIsAmpere ? kCopyingWarps : 1;

// A warp's row tile among those of an item, and its split-K part.
__device__ inline int block_tile_of(const GemvPlan& plan, int warp) { return warp * plan.warp_to_tile >> 8; }
__device__ inline int k_part_of(const GemvMatrix& matrix, int warp) {
  return warp - block_tile_of(matrix.plan, warp) * matrix.shape.k_parts;
}

// The first split-K part that an item's block multiplies.
__device__ inline int first_part(const GemvPlan& plan, int item) { return plan.traders > 1 ? item % plan.traders : 0; }

// The stages of an item's weights, first to last.
class WeightBoxes {
 public:
  __device__ WeightBoxes(const GemvMatrix& matrix, const GemvPlan& plan, int item) : map_(matrix.weights), plan_(plan) {
    const int k_part = first_part(plan, item);
    const int row_tile = (item - k_part) * plan.block_row_tiles;
    at_ = plan.is_native() ? int3{0, row_tile, 0} : int3{0, k_part, row_tile};
  }

  // Stages move along x or, for native FP8, along z.
  __device__ void fill_next(uint32_t to, uint32_t full) {
    begin_fill(full, plan_.stage_bytes);
    tma_load(to, map_, full, l2_policy(true), at_.x, at_.y, at_.z);
    at_.x += plan_.step_units;
    at_.z += plan_.stage_blocks;
  }

 private:
  const CUtensorMap& map_;
  const GemvPlan& plan_;
  int3 at_;
};

// The same for one copying warp. Each multiplying warp's share of a stage is one run of memory, and this takes every
// fourth of them.
class WeightCopies {
 public:
  __device__ WeightCopies(const GemvMatrix& matrix, const GemvPlan& plan, int item) : run_bytes_(8 * plan.step_units) {
    const GemmShape& shape = matrix.shape;
    const int part_bytes = shape.k_tiles / shape.k_parts * (run_bytes_ / plan.stage_tiles);
    const int k_part = first_part(plan, item);
    const int first_row_tile = (item - k_part) * plan.block_row_tiles;
    left_ = part_bytes - lane_offset_;
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      const int warp = first_warp_ + i * kCopyingWarps;
      // Parts are counted through the whole matrix. A warp that trades has a row tile to itself.
      const int part = first_row_tile * shape.k_parts + k_part + warp * plan.traders;
      is_wanted_[i] = warp + plan.idle_warps < kMmaWarps;
      is_live_[i] = part < shape.row_tiles * shape.k_parts;
      from_[i] = matrix.weight_tiles + int64_t{is_live_[i] ? part : 0} * part_bytes + lane_offset_;
    }
  }

  __device__ void fill_next(uint32_t to, uint32_t full) {
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      const uint32_t place = to + (first_warp_ + i * kCopyingWarps) * run_bytes_ + lane_offset_;
#pragma unroll
      for (int at = 0; at < kLongestRun; at += kWarpCopyBytes) {
        async_copy_if(is_wanted_[i] && lane_offset_ + at < run_bytes_, place + at, from_[i] + at,
                      is_live_[i] && at < left_);
      }
      from_[i] += run_bytes_;
    }
    left_ -= run_bytes_;
    end_fill(full);
  }

 private:
  static constexpr int kRuns = kMmaWarps / kCopyingWarps;
  static constexpr int kLongestRun = weight_tile_bytes(Packing::kBf16);

  const int run_bytes_;
  const int lane_offset_ = threadIdx.x % 32 * 16;
  const int first_warp_ = threadIdx.x / 32 % kCopyingWarps;
  const uint8_t* from_[kRuns];
  bool is_wanted_[kRuns];
  bool is_live_[kRuns];
  int left_;  // of a part, from this lane's first unit on
};

using WeightRequest = std::conditional_t<kIsAmpere, WeightCopies, WeightBoxes>;

// A stage of inputs, in the layout that GemvPlan describes.
__device__ inline void fill_inputs(const GemvMatrix& matrix, const GemvPlan& plan, int k_part, int step, uint32_t to,
                                   uint32_t full) {
  begin_fill(full, plan.input_stage_bytes);
  if constexpr (kIsAmpere) {
    const int unit = threadIdx.x % 8;
    const int part_tiles = matrix.shape.k_tiles / matrix.shape.k_parts;
    const int row_to_slab = ceil_div(1 << 16, plan.input_rows);
#pragma unroll 2
    for (int row = threadIdx.x % 32 / 8; row < plan.input_stage_bytes / 128; row += 4) {
      // A slab is the tokens of one weight tile. A stage has one or two for each part.
      const int slab = row * row_to_slab >> 16;
      const int token = row - slab * plan.input_rows;
      const int tile = step * plan.stage_tiles + (slab & (plan.stage_tiles - 1));
      const int column = ((k_part + (slab >> (plan.stage_tiles - 1))) * part_tiles + tile) * kTileCols + 8 * unit;
      async_copy(to + row * 128 + (unit ^ row % 8) * 16, matrix.in + (token * matrix.in_stride + column),
                 token < matrix.tokens && tile < part_tiles);
    }
  } else {
    tma_load(to, matrix.inputs, full, 0, 0, step * plan.stage_tiles, k_part);
  }
  end_fill(full);
}

}  // namespace lockstep::cuda
