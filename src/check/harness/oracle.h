#pragma once

// What each operation means, in scalar FP64. It shares no code with any back end but the block decoders.

#include <span>
#include <vector>

#include "backend/backend.h"
#include "check/harness/table.h"

namespace lockstep::check::oracle {

Table normalize(const Table& in, std::span<const float> weight, float epsilon);
Table project(const Table& in, const MatrixSource& matrix);
// Takes [gate | up] to their gated product.
Table gate(const Table& both, const Gating& gating = {});
Table add(Table left, const Table& right);

struct AttentionLayer {
  AttentionShape shape;
  std::vector<float> query_norm;  // empty when there is none
  std::vector<float> key_norm;
  std::vector<float> frequencies;
  float epsilon = 0;
  std::vector<float> value_norm;
};

// The outputs at `positions` of a sequence that starts at position 0. Keys and values are not rounded.
Table attend(const Table& projected, const AttentionLayer& layer, std::span<const int> positions);

struct DeltaLayer {
  DeltaShape shape;
  std::vector<float> conv;
  std::vector<float> decay_rate;
  std::vector<float> decay_bias;
  std::vector<float> output_norm;
  float epsilon = 0;
};

}  // namespace lockstep::check::oracle
