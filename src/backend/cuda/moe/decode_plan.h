#pragma once

#include <span>

#include "backend/cuda/moe/decode_schedule.h"
#include "backend/cuda/moe/plan.h"

namespace lockstep::cuda {

// The matrices of a layer. Without a shared expert, its layout has no rows.
struct MoeDecodeWork {
  ExpertShape shape;
  std::span<const GemmShape> router;
  ExpertLayout routed;
  ExpertLayout shared;
};

// A token's logits and then its inner rows.
int token_exchange_bytes(const ExpertShape& shape);

// No more than `resident_blocks` run, unless there are more tokens. A block's shared memory grows with its share of a
// token, so on a small GPU a launch may take fewer than `tokens`. Fails if even one token does not fit.
ExpertSchedule plan_moe_decode(const MoeDecodeWork& work, int tokens, int resident_blocks, const GpuFeatures& features);

}  // namespace lockstep::cuda
