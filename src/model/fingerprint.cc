#include "model/fingerprint.h"

#include "base/hasher.h"
#include "model/family.h"
#include "model/programs.h"

namespace lockstep {

static void hash_members(Hasher& hasher, const Family* family) { hasher.add(family->name); }

template <class Built>
static void hash_members(Hasher& hasher, const AnyKind<Built>& kind) {
  kind.add_to(hasher);
}

LOCKSTEP_HASH_MEMBERS(Sublayer, layer, place, branch, residual)
LOCKSTEP_HASH_MEMBERS(DraftHead, prefix, has_embedding, has_head)
LOCKSTEP_HASH_MEMBERS(ModelDescription, family, layout, vocabulary, hidden, layers, trained_context, norm_epsilon,
                      tied_embeddings, embedding_scale, logit_cap, normed_streams, sublayers, draft)
LOCKSTEP_HASH_MEMBERS(GenerationDefaults, sampling, max_tokens, suppressed_tokens, bad_words, stop_tokens)
LOCKSTEP_HASH_MEMBERS(Pooling, head, normalize, dimensions, labels, activation, pad_token, yes_no, default_prompt)

std::string numerics_revision(const BackendInfo& backend) {
  // Raised when the forward pass, a loader or a twin's generator changes the bits on every back end.
  constexpr int kForwardRevision = 1;
  return fmt::format("{}/{}", kForwardRevision, backend.numerics);
}

uint64_t description_hash(const ModelDescription& description) {
  Hasher hasher;
  hasher.add(description);
  // RoPE's frequencies come from the C library's pow, whose last bit may differ between machines.
  for (const auto& [values, place] : make_blueprint(description, true).constants) hasher.add(values);
  return hasher.value();
}

uint64_t model_hash(const Model& model, uint64_t weights_hash, KvType kv_type, const BackendInfo& backend) {
  ModelDescription trunk = model.description;
  trunk.drop_draft();  // Drafts never change a reply.
  Hasher hasher;
  hasher.add(numerics_revision(backend), kv_type, description_hash(trunk), model.generation, weights_hash);
  if (model.pooling != Pooling{}) hasher.add(model.pooling);
  return hasher.value();
}

}  // namespace lockstep
