// The arguments of the wgmma GEMMs.
#pragma once

#include "backend/cuda/gemm/arguments.h"
#include "backend/cuda/gemm/wgmma/plan.h"

namespace lockstep::cuda {

struct WgmmaArgs : GemmTask {
  WgmmaPlan plan;
  // It runs beside the kernel before it, which has the same inputs and lets it start only when they are ready. So it
  // waits for that kernel at its end instead, on behalf of those that follow.
  bool runs_beside = false;
  CUtensorMap weights;
  CUtensorMap inputs;
  CUtensorMap staged_out;
};

Kernel<WgmmaArgs> expanding_gemm_kernel(Packing packing, const WgmmaTile& tile);
Kernel<WgmmaArgs> fp8_gemm_kernel(const WgmmaTile& tile);

}  // namespace lockstep::cuda
