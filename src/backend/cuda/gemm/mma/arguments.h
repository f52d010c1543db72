// The arguments of the mma.sync GEMM.
#pragma once

#include <vector_types.h>

#include "backend/cuda/gemm/arguments.h"
#include "backend/cuda/gemm/mma/plan.h"
#include "backend/cuda/moe/tables.h"

namespace lockstep::cuda {

// For MoE's grouped GEMMs, in which each tile of tokens has its own expert. The routing kernel writes the tables. A
// tile's rows are entries of `lists`, each token * kMaxActiveExperts + rank, and its results are rows
// rank * tokens + token.
struct ExpertGroups {
  const ExpertTile* tiles = nullptr;
  const int32_t* count = nullptr;
  const int32_t* lists = nullptr;
  int rank_rows = 0;  // from the inputs of one rank to those of the next: 0 for gate and up, and `tokens` for down
};

struct MmaArgs : GemmTask {
  MmaPlan plan;
  ExpertGroups groups;
  const uint8_t* weights = nullptr;
  const Bf16* in = nullptr;
  int in_stride = 0;
  float4* totals = nullptr;  // a tile of sums for each block
};

// `tile` indexes kMmaTiles.
Kernel<MmaArgs> mma_kernel(int tile);

}  // namespace lockstep::cuda
