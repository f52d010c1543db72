#include "model/sublayers/delta_rule.h"

#include <array>
#include <numeric>

#include "base/error.h"
#include "model/files/tensor_reader.h"
#include "model/sublayers/attention.h"
#include "model/sublayers/builder.h"

namespace lockstep {
namespace {

constexpr TwinRange kTwinTaps{-0.8F, 0.8F};
constexpr TensorKind kBeta{"ssm_beta.weight", "linear_attn.in_proj_b.weight", Use::kGate, 17};
constexpr TensorKind kDecayBias{"ssm_dt.bias", "linear_attn.dt_bias", Use::kVector, 21, {-7, -2}};
// Gated DeltaNet
constexpr TensorKind kInput{kGgufQkv, "linear_attn.in_proj_qkv.weight", Use::kValues, 14};
constexpr TensorKind kOutputGate{"attn_gate.weight", "linear_attn.in_proj_z.weight", Use::kProjection, 15};
constexpr TensorKind kDecay{"ssm_alpha.weight", "linear_attn.in_proj_a.weight", Use::kGate, 16};
constexpr TensorKind kOutput{"ssm_out.weight", "linear_attn.out_proj.weight", Use::kOutput, 18};
constexpr TensorKind kConvolution{"ssm_conv1d.weight", "linear_attn.conv1d.weight", Use::kConvolution, 19, kTwinTaps};
constexpr TensorKind kInputByKeyHead{"ssm_in.weight", "linear_attn.in_proj_qkvz.weight", Use::kValues, 14};
constexpr TensorKind kGatesByKeyHead{"ssm_ba.weight", "linear_attn.in_proj_ba.weight", Use::kGate, 16};
// KDA
constexpr std::array kConvolutions = std::to_array<TensorKind>({
    {"ssm_conv1d_q.weight", "self_attn.q_conv1d.weight", Use::kConvolution, 41, kTwinTaps},
    {"ssm_conv1d_k.weight", "self_attn.k_conv1d.weight", Use::kConvolution, 42, kTwinTaps},
    {"ssm_conv1d_v.weight", "self_attn.v_conv1d.weight", Use::kConvolution, 43, kTwinTaps},
});
constexpr TensorKind kGateLow{"ssm_g_a.weight", "self_attn.g_a_proj.weight", Use::kProjection, 44};
constexpr TensorKind kGateWide{"ssm_g_b.weight", "self_attn.g_b_proj.weight", Use::kGrouped, 45};
constexpr TensorKind kDecayLow{"ssm_f_a.weight", "self_attn.f_a_proj.weight", Use::kProjection, 46};
constexpr TensorKind kDecayWide{"ssm_f_b.weight", "self_attn.f_b_proj.weight", Use::kGrouped, 47};

constexpr TensorKind renamed(TensorKind kind, std::string_view safetensors) {
  kind.safetensors = safetensors;
  return kind;
}

// GGUF deals the value heads to the key heads in turn, where safetensors keep each key head's together.
// The value heads are the last `value_heads * head_width` of the `size` indices.
std::vector<int> tiled_order(const DeltaShape& shape, int size, int head_width) {
  std::vector<int> order(size);
  const int first = size - shape.value_heads * head_width;
  std::iota(order.begin(), order.begin() + first, 0);
  for (int i = 0; first + i < size; ++i) {
    const int slot = i / head_width;
    const int head = slot % shape.key_heads * (shape.value_heads / shape.key_heads) + slot / shape.key_heads;
    order[first + i] = first + head * head_width + i % head_width;
  }
  return order;
}

// A matrix that holds parts of these sizes for each key head in turn. The operation wants them part by part, in
// `order`.
const TensorSpec* by_key_head(Builder& builder, const TensorKind& kind, int key_heads, const std::vector<int>& sizes,
                              const std::vector<int>& order) {
  const int head_rows = std::accumulate(sizes.begin(), sizes.end(), 0);
  TensorSpec& spec = builder.tensor(kind, key_heads * head_rows, builder.model.hidden);
  for (const int part : order) {
    const int first = std::accumulate(sizes.begin(), sizes.begin() + part, 0);
    for (int head = 0; head < key_heads; ++head) spec.row_runs.push_back({head * head_rows + first, sizes[part]});
  }
  return &spec;
}

int add_state(Builder& builder, DeltaShape shape, DeltaInputs inputs = DeltaInputs::kApart) {
  shape.tiled_heads = builder.model.layout == Layout::kGguf && inputs == DeltaInputs::kApart;
  // The least that any back end moves, which is a GPU's: each token reads 16 bits of each value of the state, and once
  // in a chunk of tokens the other 16 are read and all 32 written.
  constexpr int kChunkTokens = 16;
  const int64_t half = int64_t{2} * shape.output_width() * shape.head_size;
  return builder.cache(&CacheShape::delta_layers, shape,
                       [=](KvType, int64_t) { return half + 3 * half / kChunkTokens; });
}

Branch build_gated_deltanet(const DeltaShape& shape, DeltaInputs inputs, Builder& builder) {
  const int hidden = builder.model.hidden;
  const int heads = shape.value_heads;
  const int size = shape.head_size;
  const int group = heads / shape.key_heads;
  const bool is_apart = inputs == DeltaInputs::kApart;
  const auto by_head = [&](const TensorKind& kind, int rows, int cols, GgufStack stack = {}) {
    TensorSpec& spec = builder.tensor(kind, rows, cols);
    if (is_apart) spec.gguf_rows = tiled_order(shape, rows, rows == heads ? 1 : size);
    spec.gguf_stack = stack;
    return &spec;
  };
  const int qkvz = shape.conv_width() + shape.output_width();
  Builder::Tensors parts;
  if (inputs == DeltaInputs::kByKeyHead) {
    parts = {
        by_key_head(builder, kInputByKeyHead, shape.key_heads, {size, size, group * size, group * size}, {0, 1, 2, 3})};
  } else {
    parts = {by_head(kInput, shape.conv_width(), hidden, {"attn_qkv_gate.weight", 0, qkvz}),
             by_head(kOutputGate, shape.output_width(), hidden, {"attn_qkv_gate.weight", shape.conv_width(), qkvz})};
  }
  if (is_apart) {
    parts.push_back(by_head(kDecay, heads, hidden, {"ssm_beta_alpha.weight", heads, 2 * heads}));
    parts.push_back(by_head(kBeta, heads, hidden, {"ssm_beta_alpha.weight", 0, 2 * heads}));
  } else {
    parts.push_back(by_key_head(builder, kGatesByKeyHead, shape.key_heads, {group, group}, {1, 0}));
  }
  const Matrix* input = builder.matrix(parts);
  TensorSpec& output_spec = builder.tensor(kOutput, hidden, shape.output_width());
  if (is_apart) output_spec.gguf_cols = tiled_order(shape, output_spec.cols, size);
  TensorSpec* convolution = by_head(kConvolution, shape.conv_width(), kConvTaps);
  convolution->safetensors_shape = {convolution->rows, 1, kConvTaps};
  TensorSpec* rate = by_head(kDecayRate, heads, 1);
  rate->saved_as = SavedAs::kLogOfNegative;
  const DeltaWeights weights{add_state(builder, shape, inputs), builder.vector({convolution}), builder.vector({rate}),
                             builder.vector({by_head(kDecayBias, heads, 1)}),
                             builder.norm(kDeltaNorm, shape.head_size)};
  const Matrix* output = builder.matrix({&output_spec});
  Rows* projected = builder.rows("projected", shape.projected_width());
  Rows* mixed = builder.rows("mixed", shape.output_width());
  return {.summary = fmt::format("Gated DeltaNet with {} key and {} value heads of {}", shape.key_heads, heads,
                                 shape.head_size),
          .forward = [=](const Pass& pass) {
            pass.ops.project(pass.input(), *input, *projected);
            pass.ops.delta_rule(*projected, weights, pass.cache, *mixed);
            pass.project_and_join(*mixed, *output);
          }};
}

Branch build_kda(const DeltaShape& shape, Builder& builder) {
  const int hidden = builder.model.hidden;
  const int width = shape.output_width();
  const int rank = shape.gate_rank;
  Builder::Tensors inputs;
  for (const TensorKind& kind : {kQuery, kKey, kValue}) {
    TensorSpec& spec = builder.tensor(kind, width, hidden);
    spec.gguf_stack = {kGgufQkv, static_cast<int>(inputs.size()) * width, 3 * width};
    inputs.push_back(&spec);
  }
  for (const TensorKind& kind : {kGateLow, kDecayLow}) inputs.push_back(&builder.tensor(kind, rank, hidden));
  const GroupedMatrix* widen =
      builder.grouped({2, width, rank, shape.conv_width(), rank},
                      values_of({&builder.tensor(kGateWide, width, rank), &builder.tensor(kDecayWide, width, rank)}));
  inputs.push_back(&builder.tensor(renamed(kBeta, "self_attn.b_proj.weight"), shape.value_heads, hidden));
  const Matrix* input = builder.matrix(inputs);
  const Matrix* output = builder.matrix({&builder.tensor(kAttentionOutput, hidden, width)});
  Builder::Tensors convolutions;
  for (const TensorKind& kind : kConvolutions) {
    TensorSpec& spec = builder.tensor(kind, width, kConvTaps);
    spec.safetensors_shape = spec.gguf_shape = {width, 1, kConvTaps};
    convolutions.push_back(&spec);
  }
  TensorSpec& rate = builder.tensor(renamed(kDecayRate, "self_attn.A_log"), shape.value_heads);
  rate.saved_as = SavedAs::kLogOfNegative;
  const DeltaWeights weights{add_state(builder, shape), builder.vector(convolutions), builder.vector({&rate}),
                             builder.vector({&builder.tensor(renamed(kDecayBias, "self_attn.dt_bias"), width)}),
                             builder.norm(renamed(kDeltaNorm, "self_attn.o_norm.weight"), shape.head_size)};
  Rows* projected = builder.rows("projected", shape.projected_width());
  Rows* gates = builder.rows("gates", 2 * width);
  Rows* mixed = builder.rows("mixed", width);
  return {.summary = fmt::format("KDA with {} heads of {}", shape.value_heads, shape.head_size),
          .forward = [=](const Pass& pass) {
            pass.ops.project(pass.input(), *input, *projected);
            pass.ops.project_groups(*projected, *widen, *gates);
            pass.ops.channel_delta_rule(*projected, *gates, weights, pass.cache, *mixed);
            pass.project_and_join(*mixed, *output);
          }};
}

}  // namespace

Branch DeltaRule::build(Builder& builder) const {
  return shape.has_channel_decay() ? build_kda(shape, builder) : build_gated_deltanet(shape, inputs, builder);
}

// llama.cpp's converter now takes the first matrix apart, and still reads files in which it did not.
void DeltaRule::fit_to_gguf(TensorReader& file, int layer) {
  if (inputs == DeltaInputs::kByKeyHead && file.has(in_gguf(kInput.name, layer))) inputs = DeltaInputs::kGatesByKeyHead;
}

}  // namespace lockstep
