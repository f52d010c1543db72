// The arguments of the kernels that run all grouped GEMMs of an MoE layer in one launch.
#pragma once

#include <cuda.h>

#include "backend/cuda/moe/grouped_plan.h"
#include "backend/cuda/runtime/arguments.h"

namespace lockstep::cuda {

// Rows are BF16 or, into and between native FP8 matrices, E4M3 padded to whole panels. Strides count bytes.
struct ExpertGemm {
  CUtensorMap weights;  // these three are at place 0
  const RowTerms* row_terms = nullptr;
  const BlockScale* block_scales = nullptr;
  GemmShape shape;
  const uint8_t* in = nullptr;
  uint8_t* out = nullptr;
  int in_stride = 0;
  int out_stride = 0;
  float* inner_scales = nullptr;  // of native FP8: [row][panel]
};

struct GroupedArgs {
  uint64_t* stamp = nullptr;
  GroupedPlan plan;
  int tokens = 0;
  GateCurve gate;
  bool is_biased = false;  // never with native FP8
  const float* token_scales = nullptr;
  // The routing kernel writes these. A tile's rows are entries of `lists`, each token * kMaxActiveExperts + rank.
  const int32_t* tile_count = nullptr;
  const ExpertTile* tiles = nullptr;
  const int32_t* lists = nullptr;
  int32_t* progress = nullptr;     // the tickets drawn, then each tile's finished items of gate and up; all start at 0
  ExpertGemm gemms[kExpertGemms];  // NOLINT(modernize-avoid-c-arrays): device code cannot call std::array
};

Kernel<GroupedArgs> fp8_experts_kernel();
Kernel<GroupedArgs> expanded_experts_kernel();

}  // namespace lockstep::cuda
