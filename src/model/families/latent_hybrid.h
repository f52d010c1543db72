// What Kimi Linear and GLM share: KDA, latent attention, and experts chosen by sigmoid.
#pragma once

#include "model/families/family.h"

namespace lockstep {

struct LatentHybridDefaults {
  int first_listed_layer = 0;  // the number that `linear_attn_config` gives the first layer
  float decay_floor = 0;
  float routed_scale = 1;
  Gating gating;
  bool has_indexer = false;
};

// With dense attention and plain residuals.
ModelDescription describe_latent_hybrid(const Field& config, const LatentHybridDefaults& defaults);

// A layer with latent attention and experts.
LayerDescription describe_sparse_latent_layer(const Field& config, const LatentHybridDefaults& defaults);

}  // namespace lockstep
