// The arguments of the kernels that multiply rows by a packed matrix.
#pragma once

#include <cuda.h>

#include "backend/cuda/gemm/native/plan.h"
#include "backend/cuda/runtime/arguments.h"

namespace lockstep::cuda {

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

// For a gated matrix whose parts differ in packing. The result replaces the gate.
struct GatePairArgs {
  uint64_t* stamp = nullptr;
  Bf16* gate = nullptr;
  const Bf16* up = nullptr;
  int stride = 0;
  GateCurve curve;
};

Kernel<GatePairArgs> gate_pair_kernel();

// The raw split-K sums of a GEMM, [plane][token][stride], and the scales and biases that finish them.
struct Partials {
  const float* sums = nullptr;
  int planes = 0;
  int tokens = 0;
  int stride = 0;
  const RowTerms* row_terms = nullptr;
  const float* token_scales = nullptr;
};

struct ReduceArgs {
  uint64_t* stamp = nullptr;
  Partials partials;
  Epilogue epilogue = Epilogue::kActivation;
  void* out = nullptr;
  int out_stride = 0;
  int outputs = 0;
};

Kernel<ReduceArgs> split_k_reduce_kernel();

}  // namespace lockstep::cuda
