// The ways in which a branch's output joins the residual. All work within one token's row, in FP32.
#pragma once

#include "model/description.h"

namespace lockstep {

struct PlainResidual {
  static Joint build(Builder& builder);
};

// The branch is normalised before it is added, and the layer's whole result is scaled.
struct NormedResidual {
  static Joint build(Builder& builder);
};

// Several residuals side by side, mixed afresh for each token and sublayer.
struct HyperConnections {
  float epsilon = 0;
  int sinkhorn_rounds = 0;

  Joint build(Builder& builder) const;
};

inline void hash_members(Hasher& hasher, PlainResidual /*kind*/) { hasher.add("plain"); }
inline void hash_members(Hasher& hasher, NormedResidual /*kind*/) { hasher.add("normed"); }
LOCKSTEP_HASH_MEMBERS(HyperConnections, epsilon, sinkhorn_rounds)

}  // namespace lockstep
