// GEMMs whose activations have the type of their weights.
#pragma once

#include "backend/cuda/gemm/plan.h"
#include "backend/cuda/weights/native_layout.h"

namespace lockstep::cuda {

// A wgmma reads four row tiles whether or not a stage has them.
inline constexpr int kFp8OverreadBytes = 3 * kFp8BlockBytes;

inline constexpr int kBlockScaledTokens = 64;

// A block takes one tile, with a warp for each split-K part of each row tile.
struct BlockScaledPlan {
  int tile_tokens = 0;
  int block_row_tiles = 0;
  int token_tiles = 0;
  int blocks = 0;
  int threads = 0;
  int shared_bytes = 0;
};

BlockScaledPlan plan_block_scaled_gemm(const GemmShape& shape, int tokens);

}  // namespace lockstep::cuda
