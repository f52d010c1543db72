// Block-diagonal GEMMs. Here tokens are the MMA's A operand and weights its B operand. There is no split-K: an output
// is one run of k16 steps over its inputs, in both kernels.
#pragma once

#include "backend/cuda/runtime/arguments.h"

namespace lockstep::cuda {

// Weights lie as [strip of 32 outputs][step of 32 columns][tile of 8 outputs][lane][8 columns]. Outputs and columns are
// permuted so that what a lane loads of an input row, and stores to an output row, is 16 adjacent bytes.
inline constexpr int kStripOutputs = 32;
inline constexpr int kStripTiles = 4;
inline constexpr int kGroupStepColumns = 32;

constexpr int strip_output(int tile, int lane) { return lane / 8 * 8 + 2 * tile + lane / 4 % 2; }
constexpr int step_column(int lane) { return lane % 4 * 8; }

inline constexpr int kMaxGroupInputs = 512;

struct GroupedArgs {
  uint64_t* stamp = nullptr;
  const Bf16* weights = nullptr;
  const Bf16* in = nullptr;  // at the first group's first input
  int in_stride = 0;
  int group_stride = 0;
  int inputs = 0;
  int group_outputs = 0;
  Bf16* out = nullptr;
  int out_stride = 0;
  int tokens = 0;
};

// A warp for each strip. Shared memory is [weights | inputs].
inline constexpr int kGroupGemvTokens = 16;
inline constexpr int kGroupGemvStrips = 2;
inline constexpr int kGroupRowPadding = 32;  // keeps two tokens in different banks
Kernel<GroupedArgs> block_diagonal_gemv_kernel();

// A block keeps 2 or 4 strips in shared memory, and its warps share the tokens. The grid is (sets of strips, any).
inline constexpr int kGroupWarps = 8;
inline constexpr int kGroupWarpTokens = 32;
Kernel<GroupedArgs> block_diagonal_gemm_kernel(int strips);

}  // namespace lockstep::cuda
