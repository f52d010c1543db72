#pragma once

#include <cstdint>
#include <functional>

#include "model/description.h"

namespace lockstep {

// Adds to gated streams what a table holds for the n-grams that end at each token. The table stays where it is stored,
// and the host reads a few rows of it for each token. The last tokens and inputs of its convolution lie in the slot.
struct Ngrams {
  NgramShape shape;
  int head_size = 0;  // the table's columns
  int shards = 1;
  int shard_rows = 0;

  // What the normed streams must be for the step that `build` returns, which leaves them under `next_norm`.
  struct Built {
    Norm query_norm;
    std::function<void(Operations&)> add;
  };
  Built build(Builder& builder, Rows* streams, const Norm& next_norm, Rows* normed) const;
  void fit_to_gguf(TensorReader& file);
};

LOCKSTEP_HASH_MEMBERS(NgramShape, width, boundary, multipliers, head_rows, first_rows)
LOCKSTEP_HASH_MEMBERS(Ngrams, shape, head_size, shards, shard_rows)

}  // namespace lockstep
