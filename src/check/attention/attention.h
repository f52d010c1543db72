#pragma once

#include <functional>
#include <span>
#include <vector>

#include "check/harness/tester.h"

namespace lockstep::check {
namespace oracle {

struct AttentionLayer {
  AttentionShape shape;
  std::vector<float> query_norm;  // empty when there is none
  std::vector<float> key_norm;
  std::vector<float> frequencies;
  std::vector<float> value_norm;
  std::function<RopePosition(int cache_index)> rope_position;  // when it is not the cache index
  std::vector<float> sinks;
};

// A query or a key after its norm, which may be empty, and RoPE.
Doubles rotated_head(std::span<const float> head, std::span<const float> norm, const AttentionLayer& layer,
                     int position);

// The outputs at `positions` of a sequence that starts at position 0. Keys and values are not rounded.
Table attend(const Table& projected, const AttentionLayer& layer, std::span<const int> positions);

}  // namespace oracle

// Each axis goes its own way, as in and after an image, and none follows the cache index.
inline RopePosition scattered_position(int index) {
  return {900 + index / 3, index * 7 % 23 + index / 5, 40 + index * 13 % 31};
}

// A random layer, on the host and on a back end.
struct TestAttention {
  TestAttention(Backend& backend, Random& random, const AttentionShape& shape, bool has_norms, int layer);
  // Makes `weights` anew from `host`.
  void upload(Backend& backend, int layer);

  oracle::AttentionLayer host;
  Vectors vectors;
  AttentionWeights weights;
};

}  // namespace lockstep::check
