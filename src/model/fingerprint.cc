#include "model/fingerprint.h"

#include <algorithm>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "model/rope.h"
#include "model/weights.h"

namespace lockstep {
namespace {

// Raised when the forward pass or a loader changes the bits on every back end.
constexpr int kNumericsRevision = 1;

class Digest {
 public:
  void add_bytes(const void* data, size_t size) { state_ = XXH64(data, size, state_); }
  void add_text(std::string_view text) { add_bytes(text.data(), text.size()); }
  void add_floats(const std::vector<float>& values) { add_bytes(values.data(), values.size() * sizeof(float)); }
  template <class... Scalars>
  void add(Scalars... values) {
    (add_bytes(&values, sizeof(values)), ...);
  }
  // A setting that most models lack leaves their fingerprints alone.
  template <class Scalar>
  void add_unless(Scalar absent, Scalar value) {
    if (value != absent) add(value);
  }
  uint64_t value() const { return state_; }

 private:
  uint64_t state_ = 0;
};

void add_layer(Digest& digest, const ModelDescription& description, const LayerDescription& layer) {
  if (const auto* shape = std::get_if<AttentionShape>(&layer.mixer)) {
    digest.add(shape->heads, shape->kv_heads, shape->adjacent_pairs, shape->score_scale, shape->rotary_scale);
    digest.add_floats(rope_frequencies(description.rope_of(*shape), shape->rotary_size));
    digest.add_unless(0, shape->window);
  } else if (const auto* delta = std::get_if<DeltaShape>(&layer.mixer)) {
    digest.add(delta->key_heads, delta->value_heads, delta->tiled_heads);
    digest.add_unless(0.0F, delta->decay_floor);
  } else {
    const auto& latent = std::get<LatentShape>(layer.mixer);
    digest.add(latent.heads, latent.score_scale, latent.indexer.chosen, description.latent_epsilon);
  }
  if (layer.experts) {
    digest.add(layer.experts->active, layer.experts->renormalize);
    digest.add_unless(1.0F, layer.experts->routed_scale);
  }
  if (layer.residual == Residual::kMixed) digest.add(description.mixing_epsilon, description.mixing_rounds);
}

void add_sample(Digest& digest, const MatrixView& matrix) {
  const MatrixView row = slice_rows(matrix, matrix.rows / 2 / matrix.scales.block_rows * matrix.scales.block_rows, 1);
  digest.add_bytes(row.data, row_bytes(row.type, row.cols));
  if (row.scales.data != nullptr) {
    digest.add_bytes(row.scales.data, row_bytes(row.scales.type, ceil_div(row.cols, row.scales.block_cols)));
  }
  // The kernel maps the neighbourhood of each page that is touched.
  release_pages(matrix);
}

}  // namespace

std::string fingerprint(const Model& model, KvType kv_type, const BackendInfo& backend) {
  constexpr int kExpertStride = 32;
  const ModelDescription& description = model.description;
  Digest digest;
  digest.add(kNumericsRevision, kv_type, description.norm_epsilon);
  digest.add_unless(1.0F, description.embedding_scale);
  digest.add_unless(0.0F, description.logit_cap);
  digest.add_unless(Activation::kSilu, description.gating.activation);
  digest.add_unless(0.0F, description.gating.limit);
  digest.add_text(backend.name);
  digest.add_text(backend.numerics);
  if (model.is_twin()) digest.add_text(model.format);
  for (const LayerDescription& layer : description.layers) add_layer(digest, description, layer);
  for (const TensorSpec& spec : model.weights->specs()) {
    if (spec.key.layer == description.draft_index()) continue;  // drafts never change a result
    digest.add(spec.key.role, spec.rows, spec.cols);
    if (!spec.is_matrix) {
      digest.add_floats(model.weights->vector(spec.key));
      continue;
    }
    const MatrixView& matrix = model.weights->matrix(spec.key);
    digest.add(matrix.type, matrix.tensor_scale, matrix.scales.block_rows, matrix.scales.block_cols);
    if (!model.is_twin() && spec.key.expert % kExpertStride == 0) add_sample(digest, matrix);
  }
  return fmt::format("ls-{:016x}", digest.value());
}

}  // namespace lockstep
