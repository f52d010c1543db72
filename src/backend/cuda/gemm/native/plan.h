// GEMMs whose activations have the type of their weights.
#pragma once

#include "backend/cuda/gemm/plan.h"
#include "backend/cuda/weights/native_layout.h"

namespace lockstep::cuda {

// A wgmma reads four row tiles whether or not a stage has them.
inline constexpr int kFp8OverreadBytes = 3 * kFp8BlockBytes;

inline constexpr int kBlockScaledTokens = 64;
GemmPlan plan_block_scaled_gemm(const GemmShape& shape, int tokens);

}  // namespace lockstep::cuda
