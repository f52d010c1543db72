// Each *_arguments.h says what the host passes to some kernels and where it finds them, in plain C++.
// This is what they share.
#pragma once

#include <cstdint>
#include <limits>

#include "backend/cuda/weights/packing.h"
#include "backend/shapes.h"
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

inline constexpr float kLog2E = 1.4426950408889634F;

// SiLU and the tanh form of GELU are both g / (1 + 2^(g (linear + cubic g^2))), so kernels need no branch.
struct GateCurve {
  float linear = -kLog2E;
  float cubic = 0;
  float limit = std::numeric_limits<float>::infinity();
};

inline GateCurve gate_curve(const Gating& gating) {
  GateCurve curve;
  if (gating.activation == Activation::kGelu) {
    curve.linear *= 1.5957691216F;
    curve.cubic = 0.044715F * curve.linear;
  }
  if (gating.limit > 0) curve.limit = gating.limit;
  return curve;
}

inline constexpr int kNormGroup = 16;

// Normalised rows hold x * weight. The GEMM that reads them applies 1 / rms, which is ready or is to be made
// from sums of squares. With neither, the factor is 1.
struct TokenScales {
  const float* ready = nullptr;
  const float* square_sums = nullptr;
  int groups = 0;
  float epsilon = 0;
};

}  // namespace lockstep::cuda
