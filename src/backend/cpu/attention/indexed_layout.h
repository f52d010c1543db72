#pragma once

#include "backend/cpu/attention/head_layout.h"
#include "backend/shapes.h"

namespace lockstep::cpu {

// An indexed layer's part of a page: its KV heads as in dense attention, then in FP32 the pools' keys as
// [channel][pool_lanes] and the tokens' own, and last each token's RoPE position. The tokens' keys stay after they are
// pooled, so that a sequence can go on from any position.
struct IndexedLayout {
  // Fails for a shape that the back end cannot run.
  explicit IndexedLayout(const IndexedShape& shape);

  HeadLayout head;
  int64_t pool_lanes;  // the pools of a page, rounded up to whole vectors
  int64_t pool_keys_at;
  int64_t token_keys_at;
  int64_t positions_at;
  int64_t bytes;
};

}  // namespace lockstep::cpu
