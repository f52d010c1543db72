#pragma once

#include "backend/cuda/runtime/arguments.h"

namespace lockstep::cuda {

// ready[i] = the factor that a reader of normalised row i would apply. A block is one warp, and takes one row.
struct ReadyScalesArgs {
  uint64_t* stamp = nullptr;
  TokenScales scales;
  float* ready = nullptr;
};

Kernel<ReadyScalesArgs> ready_scales_kernel();

}  // namespace lockstep::cuda
