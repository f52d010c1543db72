#pragma once

#include "model/description.h"

namespace lockstep {

// How files arrange the rows of Gated DeltaNet's input projections.
enum class DeltaInputs : uint8_t {
  kApart,           // four matrices: q, k and v; z; a; and b. GGUF deals the value heads to the key heads in turn.
  kByKeyHead,       // two: [q | k | v | z] and [b | a], each for one key head after another
  kGatesByKeyHead,  // three: q, k and v; z; and [b | a] as above
};

// Linear attention by the gated delta rule: Gated DeltaNet, or KDA where the shape has a decay for each channel.
// Its state lies in the sequence's slot. Order of summation: the state takes tokens in order, in chunks that begin at
// fixed positions.
struct DeltaRule {
  DeltaShape shape;
  DeltaInputs inputs = DeltaInputs::kApart;

  Branch build(Builder& builder) const;
  void fit_to_gguf(TensorReader& file, int layer);
};

LOCKSTEP_HASH_MEMBERS(DeltaShape, key_heads, value_heads, head_size, tiled_heads, gate_rank, decay_floor, sigmoid_gate)
LOCKSTEP_HASH_MEMBERS(DeltaRule, shape, inputs)

// For the families that store them in ways of their own.
inline constexpr TensorKind kDecayRate{"ssm_a", "linear_attn.A_log", Use::kVector, 20, {-4, -0.25}};
inline constexpr TensorKind kDeltaNorm{"ssm_norm.weight", "linear_attn.norm.weight", Use::kNorm, 22};

}  // namespace lockstep
