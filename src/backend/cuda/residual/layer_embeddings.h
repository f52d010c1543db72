#pragma once

#include "backend/cuda/runtime/arguments.h"

namespace lockstep::cuda {

// `context` and `embedded` point at the layer's part of their first rows.
struct GateEmbeddingsArgs {
  uint64_t* stamp = nullptr;
  const Bf16* context = nullptr;
  const float* embedded = nullptr;
  Bf16* gate = nullptr;
  int context_stride = 0;
  int embedded_stride = 0;
  int gate_stride = 0;
  int width = 0;
  int tokens = 0;
  NormArgs norm;
  float factor = 0;
  GateCurve curve;
};

// A warp takes a token.
inline constexpr int kGateEmbeddingsWarps = 4;
Kernel<GateEmbeddingsArgs> gate_embeddings_kernel();

}  // namespace lockstep::cuda
