#pragma once

#include "model/description.h"

namespace lockstep {

// Linear attention by the gated delta rule: Gated DeltaNet, or KDA where the shape has a decay for each channel.
// Its state lies in the sequence's slot. Order of summation: the state takes tokens in order, in chunks that begin at
// fixed positions.
struct DeltaRule {
  DeltaShape shape;

  Branch build(Builder& builder) const;
};

LOCKSTEP_HASH_MEMBERS(DeltaShape, key_heads, value_heads, head_size, tiled_heads, gate_rank, decay_floor)
LOCKSTEP_HASH_MEMBERS(DeltaRule, shape)

// For the families that store them in ways of their own.
inline constexpr TensorKind kDecayRate{"ssm_a", "linear_attn.A_log", Use::kVector, 20, {-4, -0.25}};
inline constexpr TensorKind kDeltaNorm{"ssm_norm.weight", "linear_attn.norm.weight", Use::kNorm, 22};

}  // namespace lockstep
