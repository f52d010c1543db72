#pragma once

#include <vector>

#include "backend/cuda/gemm/arguments.h"
#include "backend/cuda/runtime/gpu.h"

namespace lockstep::cuda {

// In an FP8 GEMV every block quantises all inputs for itself. For more tokens, a separate launch is quicker.
inline constexpr int kFp8GemvTokens = 4;

struct GemvTask : GemmTask {
  const uint8_t* weight_tiles = nullptr;
  const Bf16* in = nullptr;
  int in_stride = 0;
  int in_columns = 0;
  // A matrix that is not dependent reads and writes nothing that the matrix before it writes.
  bool is_dependent = true;
};

// Collects consecutive GEMVs, and launches them as one persistent kernel once any other kernel is to run.
class FusedGemv {
 public:
  explicit FusedGemv(Gpu& gpu);

  void add(GemvTask task, Label label);

 private:
  void launch();

  Gpu& gpu_;
  Buffer traded_sums_;
  Buffer handed_;
  std::vector<GemvTask> tasks_;
};

}  // namespace lockstep::cuda
