#pragma once

#include "model/description.h"

namespace lockstep {

// A gated MLP, such as SwiGLU. Order of summation: that of its two GEMMs, whose split-K parts follow from the
// matrices' shapes alone.
struct Mlp {
  int width = 0;
  Gating gating;

  Branch build(Builder& builder) const;
};

LOCKSTEP_HASH_MEMBERS(Gating, activation, limit, up_offset)
LOCKSTEP_HASH_MEMBERS(Mlp, width, gating)

// For a branch that has an MLP as one of its parts.
struct BuiltMlp {
  BuiltMlp(const Mlp& mlp, Builder& builder);

  std::string summary;
  const Matrix* gate_up;
  const Matrix* down;
  Rows* inner;
};

}  // namespace lockstep
