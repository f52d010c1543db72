#pragma once

#include "backend/cuda/residual/normalize_arguments.h"
#include "backend/cuda/runtime/gpu.h"

namespace lockstep::cuda {

// Holds back the launch of an RMSNorm until the next launch is known. If that is a native FP8 GEMM of its rows, the
// RMSNorm quantises them too.
class HeldNorm {
 public:
  explicit HeldNorm(Gpu& gpu) : gpu_(gpu) {}

  void hold(const NormalizeArgs& args, int tokens);
  // If the held RMSNorm writes `rows` and can fill `quantized` from them, launches it so and returns true.
  bool release_quantizing(const Bf16* rows, int tokens, const Fp8Rows& quantized);

 private:
  void launch();

  Gpu& gpu_;
  NormalizeRowsArgs args_;
  int tokens_ = 0;
};

}  // namespace lockstep::cuda
