#include "model/sublayers/indexed_attention.h"

#include <algorithm>

#include "base/error.h"
#include "model/sublayers/builder.h"

namespace lockstep {
namespace {

// Safetensors stack the indexer's two projections, and GGUF holds them apart.
constexpr TensorKind kIndexBoth{"indexer.qk_proj.weight", "self_attn.indexer.index_qk_proj.weight", Use::kSmall, 130};
constexpr TensorKind kIndexQuery{"indexer.q_proj.weight", "", Use::kSmall, 130};
constexpr TensorKind kIndexKey{"indexer.k_proj.weight", "", Use::kSmall, 131};
constexpr TensorKind kIndexQueryNorm{"indexer.q_norm.weight", "self_attn.indexer.q_layernorm.weight", Use::kNorm, 132};
constexpr TensorKind kIndexKeyNorm{"indexer.k_norm.weight", "self_attn.indexer.k_layernorm.weight", Use::kNorm, 133};

void add_indexer_parts(const IndexerShape& indexer, Builder& builder, Builder::Tensors& parts) {
  const int hidden = builder.model.hidden;
  const int layer = builder.layer;
  if (builder.model.layout == Layout::kSafetensors) {
    TensorSpec& spec = builder.tensor(kIndexBoth, indexer.query_width() + indexer.head_size, hidden);
    spec.derived_from = kIndexQuery.name;
    spec.derive = [=](const ModelWeights& weights) {
      return weights.floats({{kIndexQuery.name, layer}, {kIndexKey.name, layer}});
    };
    return parts.push_back(&spec);
  }
  const auto add = [&](const TensorKind& kind, int first, int rows) {
    TensorSpec& spec = builder.tensor(kind, rows, hidden);
    spec.derived_from = kIndexBoth.name;
    spec.derive = [=](const ModelWeights& weights) {
      const std::vector<float> both = weights.floats({{kIndexBoth.name, layer}});
      return std::vector(both.begin() + int64_t{first} * hidden, both.begin() + int64_t{first + rows} * hidden);
    };
    parts.push_back(&spec);
  };
  add(kIndexQuery, 0, indexer.query_width());
  add(kIndexKey, indexer.query_width(), indexer.head_size);
}

CacheTraffic traffic_of(const IndexedShape& shape) {
  return [shape](KvType, int64_t tokens) {
    const IndexerShape& indexer = shape.indexer;
    const int64_t pools = tokens / indexer.pool_tokens;
    const int64_t dropped = std::max<int64_t>(pools - indexer.chosen, 0) * indexer.pool_tokens;
    return 2 * ((tokens - dropped) * 2 * shape.attention.kv_heads * shape.attention.head_size +
                (dropped > 0 ? pools * indexer.head_size : 0));
  };
}

}  // namespace

Branch IndexedAttention::build(Builder& builder) const {
  const int hidden = builder.model.hidden;
  const AttentionShape& attention = shape.attention;
  const int kv_width = attention.kv_heads * attention.head_size;
  Builder::Tensors parts;
  int first_row = 0;
  for (const TensorKind& kind : {kQuery, kKey, kValue}) {
    TensorSpec& spec = builder.tensor(kind, parts.empty() ? attention.query_width() : kv_width, hidden);
    spec.gguf_stack = {kGgufQkv, first_row, attention.projected_width()};
    first_row += spec.rows;
    parts.push_back(&spec);
  }
  add_indexer_parts(shape.indexer, builder, parts);
  TensorKind query_norm = kQueryNorm;
  query_norm.twin_range = around(kTwinQueryGain);
  const IndexedWeights weights{.layer = builder.cache(&CacheShape::indexed_layers, shape, traffic_of(shape)),
                               .query_norm = builder.norm(query_norm, attention.head_size),
                               .key_norm = builder.norm(kKeyNorm, attention.head_size),
                               .index_query_norm = builder.norm(kIndexQueryNorm, shape.indexer.head_size),
                               .index_key_norm = builder.norm(kIndexKeyNorm, shape.indexer.head_size),
                               .frequencies = builder.constant(rope_frequencies(rope, attention.rotary_size))};
  const Matrix* input = builder.matrix(parts);
  const Matrix* output = builder.matrix({&builder.tensor(kAttentionOutput, hidden, attention.output_width())});
  Rows* projected = builder.rows("projected", shape.projected_width());
  Rows* mixed = builder.rows("mixed", attention.output_width());
  return {.summary = fmt::format("{}attention with {} heads of {} and {} for keys and values, over {} chosen tokens",
                                 attention.gated ? "gated " : "", attention.heads, attention.head_size,
                                 attention.kv_heads, shape.indexer.chosen * shape.indexer.pool_tokens),
          .forward = [=](const Pass& pass) {
            pass.ops.project(pass.input(), *input, *projected);
            pass.ops.attend_indexed(*projected, weights, pass.cache, *mixed);
            pass.project_and_join(*mixed, *output);
          }};
}

}  // namespace lockstep
