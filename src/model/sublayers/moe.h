#pragma once

#include "model/sublayers/mlp.h"

namespace lockstep {

// A mixture of experts. Order of summation: the chosen experts best first, then the shared one.
struct Moe {
  ExpertShape shape;

  Branch build(Builder& builder) const;
};

// Both side by side, each with norms of its own. It needs a residual connection that is more than a plain sum.
struct MlpAndMoe {
  Mlp mlp;
  Moe moe;

  Branch build(Builder& builder) const;
};

LOCKSTEP_HASH_MEMBERS(ExpertShape, experts, active, width, shared_width, renormalize, scoring, routed_scale,
                      shared_gated, gating, biased)
LOCKSTEP_HASH_MEMBERS(Moe, shape)
LOCKSTEP_HASH_MEMBERS(MlpAndMoe, mlp, moe)

}  // namespace lockstep
