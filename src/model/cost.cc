#include "model/cost.h"

#include <algorithm>
#include <cmath>

#include "model/weights.h"

namespace lockstep {
namespace {

int64_t values_in(const TensorSpec& spec) { return int64_t{spec.rows} * spec.cols; }

int64_t bytes_of(const Model& model, const TensorSpec& spec) {
  return spec.is_matrix ? stored_bytes(model.weights->matrix(spec.key)) : values_in(spec) * int64_t{sizeof(float)};
}

template <class Measure>
int64_t sum_over_trunk(const Model& model, Measure measure) {
  double total = 0;
  for (const TensorSpec& spec : model.weights->specs()) {
    if (spec.key.layer < model.description.draft_index()) total += static_cast<double>(measure(spec));
  }
  return std::llround(total);
}

// The chance that some of `tokens` evenly routed tokens uses the tensor.
double chance_of_use(const Model& model, const TensorSpec& spec, int tokens) {
  if (!is_routed_expert(spec.key.role)) return 1;
  const ExpertShape shape = model.description.layer(spec.key.layer).experts.value_or(ExpertShape{1, 1});
  return 1 - std::pow(1 - static_cast<double>(shape.active) / shape.experts, tokens);
}

}  // namespace

int64_t parameter_count(const Model& model) { return sum_over_trunk(model, values_in); }

int64_t stored_weight_bytes(const Model& model) {
  return sum_over_trunk(model, [&](const TensorSpec& spec) { return bytes_of(model, spec); });
}

int64_t decode_step_bytes(const Model& model, KvType kv_type, int sequences, int depth) {
  const int64_t weights = sum_over_trunk(model, [&](const TensorSpec& spec) {
    const bool is_looked_up = spec.key.role == Role::kEmbedding && !model.description.tied_embeddings;
    const double share =
        is_looked_up ? static_cast<double>(sequences) / spec.rows : chance_of_use(model, spec, sequences);
    return share * static_cast<double>(bytes_of(model, spec));
  });
  const CacheShape cache = cache_shape(model.description, kv_type, false);
  constexpr int64_t kFloatBytes = sizeof(float);
  const int64_t seen = int64_t{depth} + 1;
  int64_t per_sequence = 0;
  for (const AttentionShape& layer : cache.attention_layers) {
    const int64_t head_bytes = kv_type == KvType::k8Bit ? layer.head_size + kFloatBytes : int64_t{2} * layer.head_size;
    per_sequence += (layer.window > 0 ? std::min<int64_t>(seen, layer.window) : seen) * 2 * layer.kv_heads * head_bytes;
  }
  for (const LatentShape& layer : cache.latent_layers) {
    const IndexerShape& indexer = layer.indexer;
    const int64_t pools = indexer.heads > 0 ? seen / indexer.pool_tokens : 0;
    const int64_t dropped = std::max<int64_t>(pools - indexer.chosen, 0) * indexer.pool_tokens;
    per_sequence += 2 * ((seen - dropped) * (layer.latent_size + layer.shared_size) +
                         (dropped > 0 ? pools * indexer.head_size : 0));
  }
  for (const DeltaShape& layer : cache.delta_layers) {
    per_sequence += 2 * kFloatBytes * layer.output_width() * layer.head_size;
  }
  return weights + sequences * per_sequence;
}

int64_t prefill_flops_per_token(const Model& model) {
  return sum_over_trunk(model, [&](const TensorSpec& spec) {
    const bool counts = spec.is_matrix && spec.key.layer != kNoLayer;
    return counts ? 2 * chance_of_use(model, spec, 1) * static_cast<double>(values_in(spec)) : 0;
  });
}

}  // namespace lockstep
