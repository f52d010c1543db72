#pragma once

#include "model/description.h"

namespace lockstep {

// Per-layer embeddings: a normed residual with a third branch at the end of each layer. A token has an input of `width`
// values for each layer, half from a table and half projected from its embedding. The residual gates that input, which
// is then projected back. Order of summation: that of its GEMMs and RMSNorms.
struct LayerEmbeddings {
  int width = 0;
  float table_scale = 1;

  Joint build(Builder& builder) const;
};

LOCKSTEP_HASH_MEMBERS(LayerEmbeddings, width, table_scale)

}  // namespace lockstep
