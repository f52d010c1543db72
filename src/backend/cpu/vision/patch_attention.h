#pragma once

#include <vector>

#include "backend/cpu/runtime/resources.h"
#include "backend/vision.h"

namespace lockstep::cpu {

// Attention among a picture's patches, with the kernels of a decoder's attention. Keys and values are laid out as in
// its pages, and KV splits are counted from the picture's first patch and merged in order.
class PatchAttentionRunner {
 public:
  explicit PatchAttentionRunner(Processor processor) : processor_(processor), scratch_(processor.pool.threads()) {}

  // `rotations` is null without RoPE.
  void run(const FloatRows& projected, const PatchGrid& grid, const PatchAttention& attention, const float* rotations,
           const FloatRows& out);

 private:
  class Layer;

  Processor processor_;
  Scratch pages_;
  std::vector<Scratch> scratch_;  // per thread
};

}  // namespace lockstep::cpu
