#include "model/sublayers/attention.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "model/files/tensor_reader.h"
#include "model/sublayers/builder.h"

namespace lockstep {
namespace {

constexpr TensorKind kQueryBias{"attn_q.bias", "self_attn.q_proj.bias", Use::kVector, 8, kTwinBias};
constexpr TensorKind kKeyBias{"attn_k.bias", "self_attn.k_proj.bias", Use::kVector, 9, kTwinBias};
constexpr TensorKind kValueBias{"attn_v.bias", "self_attn.v_proj.bias", Use::kVector, 10, kTwinBias};
constexpr TensorKind kOutputBias{"attn_output.bias", "self_attn.o_proj.bias", Use::kVector, 11, kTwinBias};
constexpr TensorKind kSinks{"attn_sinks.weight", "self_attn.sinks", Use::kVector, 140, {2, 8}};
// One tensor for all the layers without a window.
constexpr const char* kGgufDivisors = "rope_freqs.weight";

// Brings the two halves of each head's rotary part together, pair by pair.
std::vector<int> paired_order(const AttentionShape& shape, int rows) {
  std::vector<int> order(rows);
  for (int row = 0; row < rows; ++row) {
    const int within = row % shape.head_size;
    order[row] =
        row - within + (within < shape.rotary_size ? within / 2 + within % 2 * (shape.rotary_size / 2) : within);
  }
  return order;
}

// The queries', keys' or values' rows of a projection or its bias, which start at `first` of a projected row.
TensorSpec* input_part(const Attention& attention, Builder& builder, const TensorKind& kind, int first) {
  const AttentionShape& shape = attention.shape;
  const int kv_width = shape.kv_heads * shape.head_size;
  const bool is_bias = kind.use == Use::kVector;
  TensorSpec& spec =
      builder.tensor(kind, first == 0 ? shape.query_width() : kv_width, is_bias ? 1 : builder.model.hidden);
  spec.gguf_stack = {is_bias ? "attn_qkv.bias" : kGgufQkv, first, shape.projected_width()};
  if (attention.gguf_pairs_adjacent && first <= shape.query_width()) spec.gguf_rows = paired_order(shape, spec.rows);
  return &spec;
}

CacheTraffic traffic_of(const AttentionShape& shape) {
  return [shape](KvType type, int64_t tokens) {
    const int64_t head_bytes = type == KvType::k8Bit ? shape.head_size + 4 : 2 * shape.head_size;
    return (shape.window > 0 ? std::min<int64_t>(tokens, shape.window) : tokens) * 2 * shape.kv_heads * head_bytes;
  };
}

std::string summary_of(const AttentionShape& shape, std::string_view keys) {
  return fmt::format("{}attention with {} heads of {} and {} for keys and values{}", shape.gated ? "gated " : "",
                     shape.heads, shape.head_size, keys,
                     shape.window > 0 ? fmt::format(", over a window of {}", shape.window) : "");
}

Norm query_norm_of(const AttentionShape& shape, Builder& builder) {
  TensorKind kind = kQueryNorm;
  kind.twin_range = around(kTwinQueryGain * (static_cast<float>(1 / std::sqrt(shape.head_size)) / shape.score_scale));
  return builder.norm(kind, shape.head_size);
}

// Whether a layer after the one in hand reads the keys and values of `source`.
bool is_read_later(const Builder& builder, int source) {
  return std::ranges::any_of(builder.model.sublayers, [&](const Sublayer& sublayer) {
    const auto* attention = sublayer.branch.as<Attention>();
    return sublayer.layer > builder.layer && attention != nullptr && attention->keys_from == source;
  });
}

Rows* shared_rows(const AttentionShape& shape, Builder& builder, int source) {
  return builder.rows({"projected", RowsKind::kActivation, shape.projected_width(), RowsFor::kTokens, source});
}

// A layer with no keys and values of its own. Released files still hold tensors for them.
Branch build_sharing(const Attention& attention, Builder& builder) {
  const AttentionShape& shape = attention.shape;
  for (const TensorKind& kind : {kKey, kValue, kKeyNorm}) builder.spare_tensor(kind);
  builder.reads_layer(attention.keys_from);
  if (builder.is_here) builder.blueprint.cache_traffic.push_back(traffic_of(shape));
  AttentionWeights weights = builder.shared_keys.at(attention.keys_from);
  if (attention.query_key_norms) weights.query_norm = query_norm_of(shape, builder);
  const Matrix* input = builder.matrix({input_part(attention, builder, kQuery, 0)});
  const Matrix* output =
      builder.matrix({&builder.tensor(kAttentionOutput, builder.model.hidden, shape.output_width())});
  const Rows* projected = shared_rows(shape, builder, attention.keys_from);
  Rows* queries = builder.rows("queries", shape.query_width());
  Rows* mixed = builder.rows("mixed", shape.output_width());
  const bool is_last = !is_read_later(builder, attention.keys_from);
  return {.summary = summary_of(shape, fmt::format("layer {}'s cache", attention.keys_from)),
          .forward =
              [=](const Pass& pass) {
                pass.ops.project(pass.input(), *input, *queries);
                pass.ops.attend_shared(*queries, *projected, weights, is_last, pass.cache, *mixed);
                pass.project_and_join(*mixed, *output);
              },
          .only_reads_cache = true};
}

}  // namespace

Branch Attention::build(Builder& builder) const {
  if (keys_from != kNoLayer) return build_sharing(*this, builder);
  const int hidden = builder.model.hidden;
  const int first_key = shape.query_width();
  const int first_value = first_key + shape.kv_heads * shape.head_size;
  TensorSpec* query = input_part(*this, builder, kQuery, 0);
  const TensorSpec* key = input_part(*this, builder, kKey, first_key);
  const TensorSpec* value = values_from_keys ? key : input_part(*this, builder, kValue, first_value);
  const TensorSpec& output_spec = builder.tensor(kAttentionOutput, hidden, shape.output_width());
  Builder::Tensors input_biases;
  Builder::Tensors output_biases;
  if (input_bias) {
    input_biases = {input_part(*this, builder, kQueryBias, 0), input_part(*this, builder, kKeyBias, first_key),
                    input_part(*this, builder, kValueBias, first_value)};
  }
  if (output_bias) output_biases = {&builder.tensor(kOutputBias, hidden)};

  AttentionShape stored = shape;
  stored.adjacent_pairs = gguf_pairs_adjacent && builder.model.layout == Layout::kGguf;
  AttentionWeights weights{.layer = builder.cache(&CacheShape::attention_layers, stored, traffic_of(shape)),
                           .frequencies = builder.constant(rope_frequencies(rope, shape.rotary_size))};
  if (shape.window == 0 && !rope.divisors.empty()) builder.blueprint.gguf_settings[kGgufDivisors] = rope.divisors;
  if (query_key_norms) {
    weights.query_norm = query_norm_of(shape, builder);
    weights.key_norm = builder.norm(kKeyNorm, shape.head_size);
  } else {
    query->twin_gain = kTwinQueryGain;
  }
  if (value_norm)
    weights.value_norm = {builder.constant(std::vector(shape.head_size, 1.0F)), builder.model.norm_epsilon};
  if (sinks) weights.sinks = builder.vector({&builder.tensor(kSinks, shape.heads)});

  const Matrix* input = builder.matrix({query, key, value}, input_biases);
  const Matrix* output = builder.matrix({&output_spec}, output_biases);
  const bool is_shared = is_read_later(builder, builder.layer);
  if (is_shared) builder.shared_keys[builder.layer] = weights;
  Rows* projected = shared_rows(shape, builder, is_shared ? builder.layer : kNoLayer);
  Rows* mixed = builder.rows("mixed", shape.output_width());
  return {.summary = summary_of(shape, std::to_string(shape.kv_heads)) + (sinks ? ", with sinks" : ""),
          .forward = [=](const Pass& pass) {
            pass.ops.project(pass.input(), *input, *projected);
            // The layers that share come after all that add to the cache.
            if (is_shared && !pass.only_caches) {
              pass.ops.attend_shared(*projected, *projected, weights, false, pass.cache, *mixed);
            } else {
              pass.ops.attend(*projected, weights, pass.cache, *mixed);
            }
            pass.project_and_join(*mixed, *output);
          }};
}

void Attention::fit_to_gguf(TensorReader& file, int layer) {
  const auto has = [&](std::string_view name) { return file.has(in_gguf(name, layer)); };
  input_bias = input_bias || has(kQueryBias.name);
  output_bias = has(kOutputBias.name);
  values_from_keys = values_from_keys && !has(kValue.name) && !has(kGgufQkv);
  if (shape.window == 0 && file.has(kGgufDivisors))
    rope.divisors = file.take_vector(kGgufDivisors, shape.rotary_size / 2);
}

}  // namespace lockstep
