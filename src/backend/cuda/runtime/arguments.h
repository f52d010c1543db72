// What the arguments of all kernels share. Each folder's arguments.h is plain C++ that both the launcher and the
// kernels include. Every struct has a `stamp`, where the kernel writes the time when the step is profiled.
#pragma once

#include <cstdint>
#include <limits>

#include "backend/cuda/runtime/features.h"
#include "backend/cuda/weights/packing.h"
#include "backend/shapes.h"
#include "base/integers.h"

namespace lockstep::cuda {

using Bf16 = uint16_t;

// A __global__ function, and the features without which it cannot run. Gpu::launch checks them.
template <class Args>
struct Kernel {
  // NOLINTNEXTLINE(google-explicit-constructor): most kernels need nothing, and are returned as they are
  Kernel(void (*function)(Args), FeatureSet needs = 0) : function(function), needs(needs) {}

  void (*function)(Args);
  FeatureSet needs;
};

// A kernel whose own code fixes its block.
template <class Args>
struct KernelShape {
  Kernel<Args> kernel;
  int threads = 0;
  int shared_bytes = 0;
};

struct NormArgs {
  const float* weight = nullptr;
  float epsilon = 0;
};

inline constexpr float kLog2E = 1.4426950408889634F;

// Every activation is g / (1 + 2^(g (linear + cubic g^2))), so kernels need no branch.
struct GateCurve {
  float linear = -kLog2E;
  float cubic = 0;
  float limit = std::numeric_limits<float>::infinity();
  float up_offset = -0.0F;  // which changes no bit, even of -0
};

inline GateCurve gate_curve(const Gating& gating) {
  GateCurve curve;
  if (gating.activation == Activation::kGelu) {
    curve.linear *= 1.5957691216F;
    curve.cubic = 0.044715F * curve.linear;
  }
  if (gating.activation == Activation::kQuickGelu) curve.linear *= kQuickGeluSlope;
  if (gating.up_offset != 0) curve.up_offset = gating.up_offset;
  if (gating.limit > 0) curve.limit = gating.limit;
  return curve;
}

inline constexpr int kNormGroup = 16;

// The lazy half of RMSNorm. Normalised rows hold x * weight, and their reader multiplies its sums by 1 / rms. That
// factor is `ready`, or is computed from `square_sums`, [token][groups of kNormGroup columns]. With neither, it is 1.
struct TokenScales {
  const float* ready = nullptr;
  const float* square_sums = nullptr;
  int groups = 0;
  float epsilon = 0;
};

// Copies units of 16 bytes. With none it only leaves its stamp.
struct CopyArgs {
  uint64_t* stamp = nullptr;
  const void* from = nullptr;
  void* to = nullptr;
  int64_t units = 0;
};

Kernel<CopyArgs> copy_kernel();

// Each thread reads kReadUnits of 16 bytes, to measure memory.
inline constexpr int kReadUnits = 8;

struct ReadArgs {
  uint64_t* stamp = nullptr;
  const void* from = nullptr;
  uint32_t* sink = nullptr;  // keeps the compiler from dropping the loads
};

Kernel<ReadArgs> read_kernel();

}  // namespace lockstep::cuda
