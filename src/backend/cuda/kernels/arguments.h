// Each *_arguments.h says what the host passes to some kernels and where it finds them, in plain C++.
// This is what they share.
#pragma once

#include <cstdint>

#include "backend/cuda/plan/packing.h"
#include "base/integers.h"

namespace lockstep::cuda {

using Bf16 = uint16_t;

template <class Args>
using Kernel = void (*)(Args);

template <class Args>
struct KernelShape {
  Kernel<Args> kernel = nullptr;
  int threads = 0;
  int shared_bytes = 0;
};

struct NormArgs {
  const float* weight = nullptr;
  float epsilon = 0;
};

inline constexpr int kNormGroup = 16;

// Normalised rows hold x * weight. The product that reads them applies 1 / rms, which is ready or is to be made
// from sums of squares. With neither, the factor is 1.
struct TokenScales {
  const float* ready = nullptr;
  const float* square_sums = nullptr;
  int groups = 0;
  float epsilon = 0;
};

}  // namespace lockstep::cuda
