#pragma once

#include "model/description.h"
#include "model/sublayers/attention.h"

namespace lockstep {

// Multi-head latent attention without RoPE, dense or over the tokens that an indexer chooses. It stays in its absorbed
// form for prompts too, so that prefill and decode are the same arithmetic.
// Order of summation: latents in splits that begin at fixed positions, reduced first to last.
struct Mla {
  LatentShape shape;
  int query_rank = 0;  // when the queries pass through a narrow, normalised row
  float norm_epsilon = 0;

  Branch build(Builder& builder) const;
};

LOCKSTEP_HASH_MEMBERS(LatentShape, heads, latent_size, key_size, shared_size, value_size, score_scale, indexer)
LOCKSTEP_HASH_MEMBERS(Mla, shape, query_rank, norm_epsilon)

// Of the LayerNorm of the indexer's keys.
inline constexpr float kIndexEpsilon = 1e-6F;

}  // namespace lockstep
