#pragma once

#include "backend/cuda/runtime/gpu.h"
#include "backend/cuda/weights/matrix_plan.h"

namespace lockstep::cuda {

struct GemmInput;

// Holds the quantised copy of the rows that one GEMM reads.
class InputQuantizer {
 public:
  explicit InputQuantizer(Gpu& gpu);

  static int most_tokens(const Submatrix& sub);
  // The result lasts until the next call. For a native packing its rows are not BF16.
  GemmInput quantize(const GemmInput& in, const Submatrix& sub);

 private:
  Gpu& gpu_;
  Buffer rows_;
  Buffer scales_;
};

}  // namespace lockstep::cuda
