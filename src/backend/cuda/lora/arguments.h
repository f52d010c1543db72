// The arguments of LoRA's two kernels, which run before or beside the base GEMM, and after it.
#pragma once

#include "backend/cuda/gemm/arguments.h"
#include "backend/cuda/lora/plan.h"

namespace lockstep::cuda {

struct LoraArgs {
  uint64_t* stamp = nullptr;
  const LoraTile* tiles = nullptr;
  const uint8_t* slots = nullptr;
  LoraLayout layout;
  // scale * in * a^T, as A operands: [tile][part][rank tile][split-K part][token / 8][lane][4]
  float* low = nullptr;
};

struct ShrinkArgs : LoraArgs {
  const Bf16* in = nullptr;
  int in_stride = 0;
  TokenScales token_scales;
  // It follows the base GEMM, which lets it start only once the inputs are ready, and takes the SMs that it leaves
  // free.
  bool runs_beside = false;
};

// The grid is [tile][part, rank tile, split-K part].
Kernel<ShrinkArgs> lora_shrink_kernel();

struct ExpandArgs : LoraArgs {
  // The base GEMM's results. Without row terms, the one plane has its scales and biases already.
  Partials base;
  Epilogue epilogue = Epilogue::kActivation;
  GateCurve gate;
  // Where gate and up ran apart, up starts at this column, and both are rounded before the gating. Otherwise it is 0,
  // and they alternate in eights.
  int first_up = 0;
  void* out = nullptr;
  int out_stride = 0;
};

// The grid is [tile][kExpandWarps warps]. Where a step `is_small`, each warp has less to do, and so ends sooner.
struct ExpandKernel {
  Kernel<ExpandArgs> kernel;
  int warp_units = 0;
};

ExpandKernel lora_expand_kernel(bool is_gated, bool is_split, bool is_small);

}  // namespace lockstep::cuda
