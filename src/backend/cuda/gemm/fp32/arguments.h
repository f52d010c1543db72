// The FP32 GEMM of hyper-connections, on CUDA cores. All its kernels keep one order of summation:
//   1. The input is cut into split-K parts of 256 columns. Lane l of eight sums columns 4 l to 4 l + 3 of each 32.
//   2. The eight lanes are added pairwise.
//   3. The parts of a span of eight are added first to last, and then the spans.
#pragma once

#include "backend/cuda/runtime/arguments.h"

namespace lockstep::cuda {

inline constexpr int kFloatLanes = 8;
inline constexpr int kFloatPartColumns = 256;
inline constexpr int kSpanParts = 8;

// The limits of the GEMV.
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

// The grid is (outputs, any). A block needs 8 threads for each split-K part, and at least 8 for each token.
Kernel<Fp32GemmArgs> fp32_gemv_kernel();
// The grid is (token tiles, planes * output tiles).
KernelShape<Fp32GemmArgs> fp32_gemm_kernel();
// A thread for each output of each token.
inline constexpr int kFp32ReduceThreads = 64;
Kernel<Fp32GemmArgs> fp32_reduce_kernel();

class Gpu;
void launch_fp32_gemm(Gpu& gpu, const Fp32GemmArgs& args);

}  // namespace lockstep::cuda
