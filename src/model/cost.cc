#include "model/cost.h"

#include <cmath>

#include "model/programs.h"

namespace lockstep {
namespace {

// A layer's experts are all stored alike.
int64_t bytes_of(const Model& model, const TensorSpec& spec) {
  return spec.is_matrix() ? spec.copies() * stored_bytes(model.weights->matrix(spec.key()))
                          : spec.values() * int64_t{sizeof(float)};
}

template <class Measure>
int64_t sum_over_trunk(const Model& model, Measure measure) {
  double total = 0;
  for (const TensorSpec& spec : model.weights->specs()) {
    if (spec.layer < model.description.draft_index()) total += static_cast<double>(measure(spec));
  }
  return std::llround(total);
}

// The share of the tensor that so many evenly routed tokens use.
double share_used(const TensorSpec& spec, int tokens) {
  return spec.experts == 0 ? 1 : 1 - std::pow(1 - static_cast<double>(spec.active_experts) / spec.experts, tokens);
}

}  // namespace

int64_t parameter_count(const Model& model) { return sum_over_trunk(model, std::mem_fn(&TensorSpec::values)); }

int64_t stored_weight_bytes(const Model& model) {
  return sum_over_trunk(model, [&](const TensorSpec& spec) { return bytes_of(model, spec); });
}

int64_t decode_step_bytes(const Model& model, KvType kv_type, int sequences, int depth) {
  int64_t bytes = sum_over_trunk(model, [&](const TensorSpec& spec) {
    if (spec.use == Use::kTable) return 0.0;  // a few rows, which the host reads
    const bool is_head = model.description.tied_embeddings && spec.name == kEmbedding.name;
    const bool is_looked_up = spec.use == Use::kEmbedding && !is_head;
    const double share = is_looked_up ? static_cast<double>(sequences) / spec.rows : share_used(spec, sequences);
    return share * static_cast<double>(bytes_of(model, spec));
  });
  for (const CacheTraffic& layer : make_blueprint(model.description, false).cache_traffic) {
    bytes += sequences * layer(kv_type, int64_t{depth} + 1);
  }
  return bytes;
}

int64_t prefill_flops_per_token(const Model& model) {
  return sum_over_trunk(model, [&](const TensorSpec& spec) {
    const bool counts = spec.is_matrix() && spec.layer != kNoLayer && spec.use != Use::kTable;
    return counts ? 2 * share_used(spec, 1) * static_cast<double>(spec.values()) : 0;
  });
}

}  // namespace lockstep
