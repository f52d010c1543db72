// The FP32 row GEMM. Its order of sums is fixed: the input is cut into split-K parts, in each of which eight lanes take
// four columns in turn. Lanes are added pairwise, then the split-K parts of a span first to last, then the spans.
#pragma once

#include "backend/cuda/runtime/arguments.h"

namespace lockstep::cuda {

inline constexpr int kFloatLanes = 8;
inline constexpr int kFloatPartColumns = 256;
inline constexpr int kSpanParts = 8;

// The kernels for few tokens hold so many split-K parts.
inline constexpr int kFloatGemvSpans = 8;
inline constexpr int kFloatGemvParts = kFloatGemvSpans * kSpanParts;
inline constexpr int kFloatGemvTokens = 16;

inline constexpr int kFloatTileTokens = 64;
inline constexpr int kFloatTileOutputs = 24;
inline constexpr int kFloatStageColumns = 64;

struct Fp32GemmArgs {
  uint64_t* stamp = nullptr;
  const float* in = nullptr;
  const float* weights = nullptr;
  float* out = nullptr;
  int tokens = 0;
  int inputs = 0;
  int outputs = 0;
  int out_stride = 0;
  // Tiles leave their sums as [token][plane][output]. A plane is one split-K part or one span.
  float* partials = nullptr;
  int planes = 0;
  int plane_parts = 0;
};

// The grid is (outputs, any); a block has a thread for each lane of each split-K part, and at least of each token's
// spans.
Kernel<Fp32GemmArgs> fp32_gemv_kernel();
// The grid is (token tiles, planes * output tiles).
KernelShape<Fp32GemmArgs> fp32_gemm_kernel();
// A thread for each output of each token.
inline constexpr int kFp32ReduceThreads = 64;
Kernel<Fp32GemmArgs> fp32_reduce_kernel();

}  // namespace lockstep::cuda
