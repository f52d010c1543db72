// Products whose activations have the type of their weights.
#pragma once

#include "backend/cuda/weights/native_layout.h"
#include "backend/cuda/gemm/plan.h"

namespace lockstep::cuda {

// A wgmma reads four row tiles whether or not a stage has them.
inline constexpr int kFp8OverreadBytes = 3 * kFp8BlockBytes;

// With few tokens, two blocks at a time hide the latency of wgmma.
LOCKSTEP_HOST_DEVICE constexpr int fp8_stage_blocks(int tile_tokens) { return tile_tokens <= 32 ? 2 : 1; }

// `can_stage`: the output is BF16 and starts at a multiple of 16 bytes, so TMA can store it.
ProductPlan plan_fp8_product(const ProductShape& shape, int tokens, Finish finish, bool can_stage,
                             const Machine& machine);

inline constexpr int kBlockScaledTokens = 64;
ProductPlan plan_block_scaled_product(const ProductShape& shape, int tokens);

}  // namespace lockstep::cuda
