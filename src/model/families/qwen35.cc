#include <algorithm>
#include <array>
#include <string>

#include "model/families/common.h"
#include "model/sublayers/delta_rule.h"

namespace lockstep {
namespace {

constexpr double kRotaryShare = 0.25;

constexpr std::array kNames = std::to_array<TensorName>({
    {"ffn_norm.weight", "", "post_attention_norm.weight"},
    {"nextn.enorm.weight", "/mtp.pre_fc_norm_embedding.weight"},
    {"nextn.hnorm.weight", "/mtp.pre_fc_norm_hidden.weight"},
    {"nextn.eh_proj.weight", "/mtp.fc.weight"},
    {"nextn.shared_head_norm.weight", "/mtp.norm.weight"},
});

void centre_norms(TensorSpec& spec) {
  if (spec.use == Use::kNorm && spec.name != kDeltaNorm.name) spec.saved_as = SavedAs::kLessOne;
}

DeltaRule describe_delta_rule(const Field& config) {
  const DeltaShape shape{.key_heads = config["linear_num_key_heads"].count(kMaxHeads),
                         .value_heads = config["linear_num_value_heads"].count(kMaxHeads),
                         .head_size = config["linear_key_head_dim"].count(kMaxHeadSize)};
  if (shape.value_heads % shape.key_heads != 0) {
    config.refuse("{} linear value heads cannot share {} key heads", shape.value_heads, shape.key_heads);
  }
  if (config["linear_value_head_dim"].count(kMaxHeadSize) != shape.head_size) {
    config.refuse("linear key and value heads of different sizes are not supported");
  }
  check_conv_taps(config, config["linear_conv_kernel_dim"].integer_or(kConvTaps));
  // Of the output gate. Both names mean SiLU.
  if (config["output_gate_type"].string_or("") != "swish") config["output_gate_type"].expect(R"("silu")");
  config.ignore({"mamba_ssm_dtype"});  // The state is always FP32.
  return {shape};
}

// Mostly Gated DeltaNet, with gated attention every few layers and in the MTP head.
ModelDescription describe_hybrid(const Field& config, const AnyBranch& mlp) {
  ModelDescription model = describe_stack(config);
  Attention attention = describe_attention(config, model, kRotaryShare);
  attention.shape.gated = attention.query_key_norms = true;
  config["attn_output_gate"].expect("true");
  const DeltaRule delta_rule = describe_delta_rule(config);
  const std::vector<std::string> types = per_layer_texts(config, "layer_types", model);
  const int interval = config["full_attention_interval"].count(kMaxLayers, 4);
  for (int layer = 0; layer < model.layers; ++layer) {
    const bool attends = types.empty() ? (layer + 1) % interval == 0 : types[layer] == "full_attention";
    if (!attends && !types.empty() && types[layer] != "linear_attention") {
      config.refuse("the layer type \"{}\" is not supported", types[layer]);
    }
    model.add_layer(attends ? AnyBranch(attention) : delta_rule, mlp, PlainResidual{});
  }
  config.ignore({"mtp_use_dedicated_embeddings"});  // Drafts never change a result.
  if (config["mtp_num_hidden_layers"].integer_or(0) > 0) {
    model.draft = {.prefix = "mtp.layers.0."};
    model.add_layer(attention, mlp, PlainResidual{});
  }
  return model;
}

ModelDescription describe_dense(const Field& config) { return describe_hybrid(config, describe_mlp(config)); }

ModelDescription describe_sparse(const Field& config) {
  config["norm_topk_prob"].expect("true");
  config["decoder_sparse_step"].expect("1");
  Moe moe = describe_moe(config);
  moe.shape.shared_width = config["shared_expert_intermediate_size"].count(kMaxWidth);
  return describe_hybrid(config, moe);
}

void read_dense(GgufKeyReader& header) {
  read_gguf_attention(header);
  header.pass_integer("full_attention_interval", "full_attention_interval");
  header.pass_integer("ssm.group_count", "linear_num_key_heads");
  header.pass_integer("ssm.time_step_rank", "linear_num_value_heads");
  header.pass_integer("ssm.state_size", "linear_key_head_dim");
  header.pass_integer("ssm.state_size", "linear_value_head_dim");
  header.pass_integer("ssm.conv_kernel", "linear_conv_kernel_dim");
  const auto recurrent = header.metadata.integers(header.use("attention.recurrent_layers"));
  const auto layers = header.config["num_hidden_layers"].get<int64_t>();
  for (int64_t layer = 0; layer < std::min<int64_t>(layers, std::ssize(recurrent)); ++layer) {
    header.config["layer_types"].push_back(recurrent[layer] != 0 ? "linear_attention" : "full_attention");
  }
}

void read_sparse(GgufKeyReader& header) {
  read_dense(header);
  read_gguf_moe(header);
  header.pass_integer("expert_shared_feed_forward_length", "shared_expert_intermediate_size");
}

void write(const ModelDescription& model, GgufKeyWriter& header) {
  write_gguf_swiglu_layers(model, header);
  for (const Attention* attention : model.branches<Attention>(Place::kMixer)) {
    if (attention == nullptr) continue;
    // M-RoPE deals the frequencies to three axes in turn. For text it makes no difference.
    const int pairs = attention->shape.rotary_size / 2;
    header.integers("rope.dimension_sections", {(pairs + 2) / 3, (pairs + 1) / 3, pairs / 3, 0});
  }
  std::vector<int64_t> recurrent;
  for (const DeltaRule* delta_rule : model.branches<DeltaRule>(Place::kMixer)) {
    recurrent.push_back(delta_rule != nullptr ? 1 : 0);
    if (delta_rule == nullptr) continue;
    header.integer("ssm.conv_kernel", kConvTaps);
    header.integer("ssm.group_count", delta_rule->shape.key_heads);
    header.integer("ssm.time_step_rank", delta_rule->shape.value_heads);
    header.integer("ssm.state_size", delta_rule->shape.head_size);
    header.integer("ssm.inner_size", delta_rule->shape.output_width());
  }
  header.integer("full_attention_interval", std::ranges::find(recurrent, 0) - recurrent.begin() + 1);
  header.integers("attention.recurrent_layers", recurrent, GgufType::kBool);
}

const RegisterFamily kQwen35({.name = "Qwen3.5",
                              .model_type = "qwen3_5",
                              .transformers_class = "Qwen3_5ForCausalLM",
                              .describe = describe_dense,
                              .gguf_architecture = "qwen35",
                              .read_gguf = read_dense,
                              .write_gguf = write,
                              .names = kNames,
                              .adjust = centre_norms});

const RegisterFamily kQwen35Moe({.name = "Qwen3.5-MoE",
                                 .model_type = "qwen3_5_moe",
                                 .transformers_class = "Qwen3_5MoeForCausalLM",
                                 .describe = describe_sparse,
                                 .gguf_architecture = "qwen35moe",
                                 .read_gguf = read_sparse,
                                 .write_gguf = write,
                                 .names = kNames,
                                 .adjust = centre_norms});

}  // namespace
}  // namespace lockstep
