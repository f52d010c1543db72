#pragma once

#include "backend/cuda/runtime/gpu.h"
#include "backend/cuda/weights/matrix_plan.h"

namespace lockstep::cuda {

struct ProductSource;

// Holds the quantised copy of the rows that one product reads.
class InputQuantizer {
 public:
  explicit InputQuantizer(Gpu& gpu);

  static int most_tokens(const Panel& panel);
  // The result lasts until the next call. For a native packing its rows are not BF16.
  ProductSource quantize(const ProductSource& in, const Panel& panel);

 private:
  Gpu& gpu_;
  Buffer rows_;
  Buffer scales_;
};

}  // namespace lockstep::cuda
