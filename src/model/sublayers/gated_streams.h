#pragma once

#include <optional>

#include "model/description.h"
#include "model/sublayers/ngrams.h"

namespace lockstep {

// Several residuals side by side. A sublayer reads the mean of their norms under a low-rank gate for every value, and
// adds its output to each with a weight of the token's own. The LM head reads them in the same way. A model that has
// them sets `normed_streams`, since these norms take the place of the usual ones.
struct GatedStreams {
  int rank = 0;
  std::optional<Ngrams> ngrams;  // added before the sublayer reads

  Joint build(Builder& builder) const;
  void fit_to_gguf(TensorReader& file, int layer);
};

LOCKSTEP_HASH_MEMBERS(GatedStreams, rank, ngrams)

}  // namespace lockstep
