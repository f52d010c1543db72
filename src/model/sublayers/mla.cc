#include "model/sublayers/mla.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "model/sublayers/attention.h"
#include "model/sublayers/builder.h"

namespace lockstep {
namespace {

constexpr TensorKind kQueryLow{"attn_q_a.weight", "self_attn.q_a_proj.weight", Use::kProjection, 48};
constexpr TensorKind kQueryLowNorm{"attn_q_a_norm.weight", "self_attn.q_a_layernorm.weight", Use::kNorm, 49};
constexpr TensorKind kQueryWide{"attn_q_b.weight", "self_attn.q_b_proj.weight", Use::kProjection, 50};
constexpr TensorKind kLatent{"attn_kv_a_mqa.weight", "self_attn.kv_a_proj_with_mqa.weight", Use::kProjection, 51};
constexpr TensorKind kLatentNorm{"attn_kv_a_norm.weight", "self_attn.kv_a_layernorm.weight", Use::kNorm, 52};
// Safetensors hold one matrix that expands a latent: for each head, rows for its key and then for its value.
// GGUF holds the keys' rows, each head's transposed, apart from the values'.
constexpr TensorKind kExpansion{"attn_kv_b.weight", "self_attn.kv_b_proj.weight", Use::kGrouped, 53};
constexpr TensorKind kKeyAbsorption{"attn_k_b.weight", "", Use::kGrouped, 54};
constexpr TensorKind kValueExpansion{"attn_v_b.weight", "", Use::kGrouped, 55};

constexpr TensorKind kIndexQuery{"indexer.attn_q_b.weight", "self_attn.indexer.wq_b.weight", Use::kProjection, 56};
constexpr TensorKind kIndexKey{"indexer.attn_k.weight", "self_attn.indexer.wk.weight", Use::kProjection, 57};
constexpr TensorKind kIndexNorm{"indexer.k_norm.weight", "self_attn.indexer.k_norm.weight", Use::kNorm, 58};
constexpr TensorKind kIndexBias{"indexer.k_norm.bias", "self_attn.indexer.k_norm.bias", Use::kVector, 59, kTwinBias};
constexpr TensorKind kIndexWeights{"indexer.proj.weight", "self_attn.indexer.weights_proj.weight", Use::kSmall, 60};
constexpr TensorKind kPoolGate{"indexer.pool_gate", "self_attn.indexer.index_kpool_compress_gate", Use::kProjection,
                               61};
constexpr TensorKind kPoolBias{"indexer.pool_bias", "self_attn.indexer.index_kpool_compress_ape", Use::kVector, 62,
                               kTwinBias};

using Floats = std::vector<float>;

// Transposes each of the consecutive [rows, cols] matrices in `values`.
Floats transpose_each(const Floats& values, size_t rows, size_t cols) {
  Floats result(values.size());
  for (size_t start = 0; start < values.size(); start += rows * cols) {
    for (size_t row = 0; row < rows; ++row) {
      for (size_t col = 0; col < cols; ++col) result[start + col * rows + row] = values[start + row * cols + col];
    }
  }
  return result;
}

// One of GGUF's two matrices, from a file of either layout.
Floats split_expansion(const ModelWeights& weights, const LatentShape& shape, int layer, bool of_keys) {
  if (!weights.has_matrix({kExpansion.name, layer})) {
    return weights.floats({{(of_keys ? kKeyAbsorption : kValueExpansion).name, layer}});
  }
  const Floats whole = weights.floats({{kExpansion.name, layer}});
  const int64_t keys = int64_t{shape.key_size} * shape.latent_size;
  const int64_t both = std::ssize(whole) / shape.heads;
  Floats part;
  for (auto head = whole.begin(); head != whole.end(); head += both) {
    part.insert(part.end(), head + (of_keys ? 0 : keys), head + (of_keys ? keys : both));
  }
  return of_keys ? transpose_each(part, shape.key_size, shape.latent_size) : part;
}

Floats join_expansion(const ModelWeights& weights, const LatentShape& shape, int layer) {
  const Floats keys = transpose_each(split_expansion(weights, shape, layer, true), shape.latent_size, shape.key_size);
  const Floats values = split_expansion(weights, shape, layer, false);
  Floats joined;
  for (int head = 0; head < shape.heads; ++head) {
    for (const Floats* part : {&keys, &values}) {
      const int64_t size = std::ssize(*part) / shape.heads;
      joined.insert(joined.end(), part->begin() + head * size, part->begin() + (head + 1) * size);
    }
  }
  return joined;
}

// Returns the block-diagonal matrices that take a query into the latent's space, and a result out of it.
std::pair<const GroupedMatrix*, const GroupedMatrix*> build_expansion(const LatentShape& shape, Builder& builder) {
  const int layer = builder.layer;
  const auto part = [&](bool of_keys) -> Recipe<Floats> {
    return [=](const ModelWeights& weights) { return split_expansion(weights, shape, layer, of_keys); };
  };
  const auto by_head = [&](const TensorKind& kind, int rows, int cols, bool of_keys) {
    TensorSpec& spec = builder.tensor(kind, shape.heads * rows, cols);
    spec.groups = shape.heads;
    if (shape.heads > 1) spec.gguf_shape = {shape.heads, rows, cols};
    spec.derived_from = kExpansion.name;
    spec.derive = part(of_keys);
    // Transposed, it reads the latent.
    if (of_keys) spec.twin_gain = std::sqrt(static_cast<float>(cols * shape.heads) / static_cast<float>(spec.rows));
  };
  if (builder.model.layout == Layout::kGguf) {
    by_head(kKeyAbsorption, shape.latent_size, shape.key_size, true);
    by_head(kValueExpansion, shape.value_size, shape.latent_size, false);
  } else {
    TensorSpec& spec = builder.tensor(kExpansion, shape.heads * (shape.key_size + shape.value_size), shape.latent_size);
    spec.derived_from = kValueExpansion.name;
    spec.derive = [=](const ModelWeights& weights) { return join_expansion(weights, shape, layer); };
  }
  return {builder.grouped({shape.heads, shape.latent_size, shape.key_size, 0, shape.key_size + shape.shared_size},
                          part(true)),
          builder.grouped({shape.heads, shape.value_size, shape.latent_size, 0, shape.latent_size}, part(false))};
}

CacheTraffic traffic_of(const LatentShape& shape) {
  return [shape](KvType, int64_t tokens) {
    const IndexerShape& indexer = shape.indexer;
    const int64_t pools = indexer.heads > 0 ? tokens / indexer.pool_tokens : 0;
    const int64_t dropped = std::max<int64_t>(pools - indexer.chosen, 0) * indexer.pool_tokens;
    return 2 * ((tokens - dropped) * (shape.latent_size + shape.shared_size) +
                (dropped > 0 ? pools * indexer.head_size : 0));
  };
}

}  // namespace

Branch Mla::build(Builder& builder) const {
  const int hidden = builder.model.hidden;
  const auto norm = [&](const TensorKind& kind, int width, float epsilon) {
    return Norm{builder.norm(kind, width).weight, epsilon};
  };
  const bool is_low = query_rank > 0;
  const Matrix* narrow = is_low ? builder.matrix({&builder.tensor(kQueryLow, query_rank, hidden)}) : nullptr;
  const Norm low_norm = is_low ? norm(kQueryLowNorm, query_rank, norm_epsilon) : Norm{};
  Rows* low = is_low ? builder.rows("low queries", query_rank, RowsKind::kFloat) : nullptr;
  Rows* low_normalized = is_low ? builder.rows("low queries", query_rank, RowsKind::kNormalized) : nullptr;
  TensorSpec& query = builder.tensor(is_low ? kQueryWide : kQuery, shape.heads * (shape.key_size + shape.shared_size),
                                     is_low ? query_rank : hidden);
  query.twin_gain = kTwinQueryGain;
  Builder::Tensors query_parts = {&query};
  Builder::Tensors key_parts = {&builder.tensor(kLatent, shape.latent_size + shape.shared_size, hidden)};
  LatentWeights weights{.layer = builder.cache(&CacheShape::latent_layers, shape, traffic_of(shape)),
                        .latent_norm = norm(kLatentNorm, shape.latent_size, norm_epsilon)};
  const auto expansion = build_expansion(shape, builder);
  const Matrix* output = builder.matrix({&builder.tensor(kAttentionOutput, hidden, shape.output_width())});
  const IndexerShape& indexer = shape.indexer;
  if (indexer.heads > 0) {
    query_parts.push_back(&builder.tensor(kIndexQuery, indexer.query_width(), query_rank));
    key_parts.push_back(&builder.tensor(kIndexKey, indexer.head_size, hidden));
    key_parts.push_back(&builder.tensor(kPoolGate, indexer.head_size, hidden));
    key_parts.push_back(&builder.tensor(kIndexWeights, indexer.heads, hidden));
    weights.index_norm = norm(kIndexNorm, indexer.head_size, kIndexEpsilon);
    weights.index_bias = builder.vector({&builder.tensor(kIndexBias, indexer.head_size)});
    weights.pool_bias = builder.vector({&builder.tensor(kPoolBias, indexer.pool_tokens, indexer.head_size)});
  }
  const Matrix* key_input = builder.matrix(key_parts);
  const Matrix* query_input = builder.matrix(query_parts);
  Rows* keys = builder.rows("projected", shape.key_width());
  Rows* queries = builder.rows("queries", shape.query_width());
  Rows* absorbed = builder.rows("absorbed", shape.absorbed_width());
  Rows* attended = builder.rows("attended", shape.absorbed_width());
  Rows* mixed = builder.rows("mixed", shape.output_width());
  const int chosen = indexer.chosen * indexer.pool_tokens;
  return {.summary = fmt::format("attention with {} heads on a latent of {}{}", shape.heads, shape.latent_size,
                                 chosen > 0 ? fmt::format(", over {} chosen tokens", chosen) : ""),
          .forward = [=](const Pass& pass) {
            pass.ops.project(pass.input(), *key_input, *keys);
            if (is_low) {
              pass.ops.project(pass.input(), *narrow, *low);
              pass.ops.normalize(*low, low_norm, *low_normalized);
            }
            pass.ops.project(is_low ? *low_normalized : pass.input(), *query_input, *queries);
            pass.ops.project_groups(*queries, *expansion.first, *absorbed);
            pass.ops.attend_latent(*queries, *absorbed, *keys, weights, pass.cache, *attended);
            pass.ops.project_groups(*attended, *expansion.second, *mixed);
            pass.project_and_join(*mixed, *output);
          }};
}

}  // namespace lockstep
