#pragma once

// One token's part of the operations on the residual and on hyper-connections.

#include "backend/cpu/runtime/resources.h"

namespace lockstep::cpu {

void scale_values(float factor, float* values, int64_t count);

// Hyper-connections' way into a sublayer, with weights whose size has been checked. `width` is that of one stream.
class StreamGatherer {
 public:
  // Without weights, the result is the mean and `mixing` is not used.
  StreamGatherer(const Kernels& kernels, const MixingWeights* weights, int64_t width);
  // `mixing` comes as logits and leaves as [read | write | matrix].
  void apply(const float* streams, float* mixing, float* residual) const;

 private:
  void finish_mixing(const float* streams, float* mixing) const;

  const Kernels& kernels_;
  const MixingWeights* weights_;
  const float* base_;
  int64_t width_;
};

// Without a mixing, each stream becomes the branch.
void scatter_to_streams(const float* branch, const float* mixing, int64_t width, float* streams);

}  // namespace lockstep::cpu
