// GEMMs whose activations have the type of their weights.
#pragma once

#include "backend/cuda/gemm/plan.h"
#include "backend/cuda/weights/native_layout.h"

namespace lockstep::cuda {

// A wgmma reads four row tiles whether or not a stage has them.
inline constexpr int kFp8OverreadBytes = 3 * kFp8BlockBytes;

// With few tokens, two blocks at a time hide the latency of wgmma.
LOCKSTEP_HOST_DEVICE constexpr int fp8_stage_blocks(int tile_tokens) { return tile_tokens <= 32 ? 2 : 1; }

// `can_stage`: the output is BF16 and starts at a multiple of 16 bytes, so TMA can store it.
GemmPlan plan_fp8_gemm(const GemmShape& shape, int tokens, Epilogue epilogue, bool can_stage,
                       const GpuFeatures& features);

inline constexpr int kBlockScaledTokens = 64;
GemmPlan plan_block_scaled_gemm(const GemmShape& shape, int tokens);

}  // namespace lockstep::cuda
