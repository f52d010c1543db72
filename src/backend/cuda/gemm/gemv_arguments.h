// The arguments of the persistent fused GEMV.
#pragma once

#include <vector_types.h>

#include "backend/cuda/gemm/arguments.h"
#include "backend/cuda/gemm/gemv_plan.h"

namespace lockstep::cuda {

struct GemvMatrix : GemmTask {
  const Bf16* in = nullptr;
  int in_stride = 0;
  int in_columns = 0;
  GemvPlan plan;
  uint4* traded_sums = nullptr;  // kTradeBytes for each item; zero between launches
  int first_block = 0;   // the block that takes item 0; independent matrices continue where the last one stopped
  int grid_barrier = 0;  // the number, from 1, of the grid barrier before this matrix; 0 for none
  // For few tokens. Each of the first blocks fetches the input, unless the matrix before has the same.
  int fetching_blocks = 0;
  const Bf16* handed_in = nullptr;  // in GemvArgs::handed; null if the input comes through the grid barrier
  Bf16* handed_out = nullptr;
  const uint8_t* weight_tiles = nullptr;
  // Only with TMA.
  CUtensorMap weights;
  CUtensorMap inputs;  // not for native FP8
};

struct GemvArgs {
  int32_t* counter = nullptr;  // two of them, zero between launches
  GemvMemory memory;
  int matrix_count = 0;
  int grid_barriers = 0;
  uint4* handed = nullptr;  // the rows that matrices hand over; zero between launches
  int handed_units = 0;
  int last_handed_in = -1;                // the last matrix with such an input
  GemvMatrix matrices[kMaxGemvMatrices];  // NOLINT(modernize-avoid-c-arrays): device code cannot call std::array
};
static_assert(sizeof(GemvArgs) <= 4096, "the most that a kernel's arguments may usually take");

// Every block of the grid must be resident at once. The second kernel takes one token tile, and the third two. The
// fourth takes one, and also runs native FP8 matrices.
Kernel<GemvArgs> few_token_gemv_kernel(int tokens, bool has_codebooks);
Kernel<GemvArgs> gemv_kernel(bool has_codebooks);
Kernel<GemvArgs> wide_gemv_kernel(bool has_codebooks);
Kernel<GemvArgs> fp8_gemv_kernel(bool has_codebooks);

}  // namespace lockstep::cuda
