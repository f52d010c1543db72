#pragma once

#include "backend/cuda/gemm/arguments.h"
#include "backend/cuda/runtime/gpu.h"

namespace lockstep::cuda {

// Collects consecutive GEMVs, and launches them as one persistent kernel once any other kernel is to run.
class FusedGemv {
 public:
  explicit FusedGemv(Gpu& gpu) : gpu_(gpu) {}

  // A matrix that is not `dependent` reads and writes nothing that the matrix before it writes.
  void add(GemvMatrix matrix, bool dependent, Label label);

 private:
  void launch();

  Gpu& gpu_;
  GemvArgs args_;
};

}  // namespace lockstep::cuda
