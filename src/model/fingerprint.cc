#include "model/fingerprint.h"

#include "base/hasher.h"
#include "model/families/family.h"
#include "model/rope.h"

namespace lockstep {

static void hash_members(Hasher& hasher, const Family* family) { hasher.add(family->name); }

// Without spatial_pairs, which changes no bit of a text, whose three axes are equal.
static void hash_members(Hasher& hasher, const AttentionShape& shape) {
  const auto& [heads, kv_heads, head_size, rotary_size, adjacent_pairs, gated, score_scale, rotary_scale, window,
               spatial_pairs] = shape;
  hasher.add(heads, kv_heads, head_size, rotary_size, adjacent_pairs, gated, score_scale, rotary_scale, window);
}

LOCKSTEP_HASH_MEMBERS(DeltaShape, key_heads, value_heads, head_size, tiled_heads, gate_rank, decay_floor)
LOCKSTEP_HASH_MEMBERS(IndexerShape, heads, head_size, pool_tokens, chosen)
LOCKSTEP_HASH_MEMBERS(LatentShape, heads, latent_size, key_size, shared_size, value_size, score_scale, indexer)
LOCKSTEP_HASH_MEMBERS(Gating, activation, limit)
LOCKSTEP_HASH_MEMBERS(ExpertShape, experts, active, width, shared_width, renormalize, scoring, routed_scale,
                      shared_gated, gating)
LOCKSTEP_HASH_MEMBERS(LayerDescription, mixer, query_key_norms, value_norm, values_from_keys, input_bias, output_bias,
                      query_rank, feed_forward_width, experts, residual)
LOCKSTEP_HASH_MEMBERS(YarnScaling, factor, original_context, slow_turns, fast_turns)
LOCKSTEP_HASH_MEMBERS(RopeDescription, base, linear_factor, divisors, yarn)
LOCKSTEP_HASH_MEMBERS(ModelDescription, family, layout, vocabulary, hidden, trained_context, norm_epsilon,
                      latent_epsilon, mixing_epsilon, mixing_rounds, tied_embeddings, embedding_scale, logit_cap,
                      gating, rope, window_rope, layers, draft_layer, draft_has_embedding, draft_has_head)
LOCKSTEP_HASH_MEMBERS(GenerationDefaults, sampling, max_tokens, suppressed_tokens, bad_words, stop_tokens)

std::string numerics_revision(const BackendInfo& backend) {
  // Raised when the forward pass, a loader or a twin's generator changes the bits on every back end.
  constexpr int kForwardRevision = 1;
  return fmt::format("{}/{}", kForwardRevision, backend.numerics);
}

uint64_t model_hash(const Model& model, uint64_t weights_hash, KvType kv_type, const BackendInfo& backend) {
  // Drafts never change a reply.
  ModelDescription description = model.description;
  description.draft_layer.reset();
  description.draft_has_embedding = description.draft_has_head = false;
  Hasher hasher;
  hasher.add(numerics_revision(backend), kv_type, description, model.generation, weights_hash);
  // These come from the C library's pow, whose last bit may differ between machines.
  for (const LayerDescription& layer : description.layers) {
    if (const auto* shape = std::get_if<AttentionShape>(&layer.mixer)) {
      hasher.add(rope_frequencies(description.rope_of(*shape), shape->rotary_size));
    }
  }
  return hasher.value();
}

}  // namespace lockstep
