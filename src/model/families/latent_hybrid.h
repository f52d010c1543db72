// What Kimi Linear and GLM share: KDA, MLA, and experts chosen by sigmoid.
#pragma once

#include "model/families/common.h"
#include "model/sublayers/delta_rule.h"
#include "model/sublayers/mla.h"

namespace lockstep {

struct LatentHybrid {
  Mla mla;
  Moe moe;
  AnyResidual residual = PlainResidual{};
  int first_listed_layer = 0;  // the number that `linear_attn_config` gives the first layer
  float usual_decay_floor = 0;
};

// Without an indexer, and without the epsilon of its norms.
Mla describe_mla(const Field& config);
Moe describe_sigmoid_moe(const Field& config, float usual_scale);
// The dense layers' MLPs have the experts' gating.
ModelDescription describe_latent_hybrid(const Field& config, const LatentHybrid& parts);
void cut_layer_numbers(const Field& whole, int layers, Json& cut);

// The GGUF keys that both families have.
void read_gguf_latent_hybrid(GgufKeyReader& header);
void write_gguf_latent_hybrid(const ModelDescription& model, GgufKeyWriter& header);

inline constexpr double kLatentHybridEpsilon = 1e-5;

}  // namespace lockstep
