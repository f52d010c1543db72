// GEMMs of rows and packed matrices.
#pragma once

#include <cuda.h>

#include "backend/cuda/gemm/gemv_plan.h"
#include "backend/cuda/gemm/native/plan.h"
#include "backend/cuda/moe/tables.h"
#include "backend/cuda/runtime/arguments.h"

namespace lockstep::cuda {

// For a GEMM with an expert for each tile of tokens. The kernel before it writes both.
struct GemmGroups {
  const ExpertTile* tiles = nullptr;
  const int32_t* count = nullptr;
};

struct GemmTask {
  uint64_t* stamp = nullptr;
  const RowTerms* row_terms = nullptr;       // padded to a whole block of row tiles
  const BlockScale* block_scales = nullptr;  // of native FP8: [row tile][block]
  TokenScales token_scales;
  Epilogue epilogue = Epilogue::kActivation;
  GateCurve gate;
  void* out = nullptr;
  int out_stride = 0;
  int outputs = 0;
  float* residual = nullptr;
  const float* norm_weight = nullptr;
  float* square_sums = nullptr;
  int tokens = 0;
  GemmShape shape;
};

struct GemvMatrix : GemmTask {
  const Bf16* in = nullptr;
  int in_stride = 0;
  int in_columns = 0;
  int part_columns = 0;
  GemvPlan plan;
  int first_block = 0;   // that takes item 0
  int grid_barrier = 0;  // which meeting of all blocks comes before it, counted from 1; 0 for none
  CUtensorMap weights;
};

struct GemvArgs {
  int32_t* counter = nullptr;  // zero between launches
  GemvMemory memory;
  int matrix_count = 0;
  int grid_barriers = 0;
  GemvMatrix matrices[kMaxGemvMatrices];  // NOLINT(modernize-avoid-c-arrays): device code cannot call std::array
};

// Every block of the grid must be resident at once.
Kernel<GemvArgs> gemv_kernel();

struct GemmArgs : GemmTask {
  GemmGroups groups;
  GemmPlan plan;
  CUtensorMap weights;
  CUtensorMap inputs;
  CUtensorMap staged_out;  // the wgmma kernel's BF16 output
};

// For a gated matrix whose parts differ in packing. The result replaces the gate.
struct GatePairArgs {
  uint64_t* stamp = nullptr;
  Bf16* gate = nullptr;
  const Bf16* up = nullptr;
  int stride = 0;
  GateCurve curve;
};

Kernel<GatePairArgs> gate_pair_kernel();
Kernel<GemmArgs> mma_gemm_kernel(Packing packing);
Kernel<GemmArgs> wgmma_gemm_kernel(Packing packing, int tile_tokens);

}  // namespace lockstep::cuda
