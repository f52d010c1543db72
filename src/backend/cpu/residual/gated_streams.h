// Gated residual streams, and the n-grams that are added to them. Every sum is a dot product within one stream.
#pragma once

#include <span>

#include "backend/cpu/runtime/cache.h"
#include "backend/cpu/runtime/resources.h"

namespace lockstep::cpu {

// The RMSNorm of each of a row's streams, with weights whose size has been checked.
class StreamNorm {
 public:
  StreamNorm(const Kernels& kernels, const Norm& norm, int64_t width)
      : kernels_(kernels),
        weights_(CpuVector::values(norm.weight, kStreams * width, "the streams' norm")),
        epsilon_(norm.epsilon),
        width_(width) {}

  // `in` and `out` point to that one stream.
  void apply(int64_t stream, const float* in, float* out) const {
    kernels_.scale(in, inverse_rms(kernels_, in, width_, epsilon_), weights_ + stream * width_, out, width_);
  }
  void apply(const float* in, float* out) const {
    for (int64_t s = 0; s < kStreams; ++s) apply(s, in + s * width_, out + s * width_);
  }

 private:
  const Kernels& kernels_;
  const float* weights_;
  float epsilon_;
  int64_t width_;
};

// These take one token's rows, as Operations defines them. `width` is a stream's.
void add_to_streams(const float* branch, const float* logits, int64_t width, float* streams);
void activate_low(const float* low, int64_t count, float* out);
// It overwrites `gates`.
void blend_streams(const Kernels& kernels, const float* normed, float* gates, int64_t width, float* out);

// A slot holds a ring of the convolution's inputs, and then one of tokens.
int64_t ngram_state_bytes(const NgramShape& shape);

class Ngrams {
 public:
  explicit Ngrams(Processor processor) : processor_(processor) {}

  static int64_t scratch_bytes(const CacheShape& shape, int64_t step_rows);

  void look_up(const Step& step, std::span<const TokenId> tokens, const NgramWeights& weights, const CpuCache& cache,
               const FloatRows& out) const;
  void add(const Step& step, const FloatRows& projected, const FloatRows& queries, const NgramWeights& weights,
           const CpuCache& cache, const FloatRows& streams);

 private:
  Processor processor_;
  Scratch inputs_;
};

}  // namespace lockstep::cpu
