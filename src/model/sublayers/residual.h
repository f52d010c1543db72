// The ways in which a branch's output joins the residual. All work within one token's row, in FP32.
#pragma once

#include "model/description.h"

namespace lockstep {

struct PlainResidual {
  static Joint build(Builder& builder);
};

// The branch is normalised before it is added.
struct NormedResidual {
  bool scales_layer = true;  // the layer's whole result is multiplied by kLayerScale

  Joint build(Builder& builder) const;
};

// Several residuals side by side, mixed afresh for each token and sublayer.
struct HyperConnections {
  float epsilon = 0;
  int sinkhorn_rounds = 0;

  Joint build(Builder& builder) const;
};

inline void hash_members(Hasher& hasher, PlainResidual /*kind*/) { hasher.add("plain"); }
LOCKSTEP_HASH_MEMBERS(NormedResidual, scales_layer)
LOCKSTEP_HASH_MEMBERS(HyperConnections, epsilon, sinkhorn_rounds)

inline constexpr TensorKind kLayerScale{"layer_output_scale.weight", "layer_scalar", Use::kVector, 66, {0.95F, 1}};

}  // namespace lockstep
