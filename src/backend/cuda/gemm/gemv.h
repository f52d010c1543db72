#pragma once

#include "backend/cuda/runtime/gpu.h"
#include "backend/cuda/gemm/arguments.h"

namespace lockstep::cuda {

// Collects consecutive products of few tokens, and launches them as one when something else is to run.
class ProductChain {
 public:
  explicit ProductChain(Gpu& gpu) : gpu_(gpu) {}

  // A link that is not `dependent` reads and writes nothing that the link before it writes.
  void add(ChainLink link, bool dependent, Label label);

 private:
  void launch();

  Gpu& gpu_;
  ChainArgs args_;
};

}  // namespace lockstep::cuda
