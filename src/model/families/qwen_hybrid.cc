#include "model/families/qwen_hybrid.h"

#include <algorithm>
#include <string>

namespace lockstep {

void centre_norms(TensorSpec& spec) {
  if (spec.use == Use::kNorm && spec.name != kDeltaNorm.name) spec.saved_as = SavedAs::kLessOne;
}

Attention describe_gated_attention(const Field& config, ModelDescription& model) {
  constexpr double kRotaryShare = 0.25;
  Attention attention = describe_attention(config, model, kRotaryShare);
  attention.shape.gated = attention.query_key_norms = true;
  config["attn_output_gate"].expect("true");
  return attention;
}

DeltaRule describe_gated_deltanet(const Field& config) {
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
  config.ignore({"mamba_ssm_dtype"});  // The state is always FP32.
  return {shape};
}

Moe describe_moe_with_shared_expert(const Field& config) {
  config["decoder_sparse_step"].expect("1");
  if (!config["mlp_only_layers"].integers().empty()) config.refuse("\"mlp_only_layers\" must be empty");
  Moe moe = describe_moe(config);
  moe.shape.shared_width = config["shared_expert_intermediate_size"].count(kMaxWidth);
  return moe;
}

std::vector<bool> attending_layers(const Field& config, const ModelDescription& model, std::string_view other_name) {
  const std::vector<std::string> types = per_layer_texts(config, "layer_types", model);
  const int interval = config["full_attention_interval"].count(kMaxLayers, 4);
  std::vector<bool> attends;
  for (int layer = 0; layer < model.layers; ++layer) {
    attends.push_back(types.empty() ? (layer + 1) % interval == 0
                                    : types[layer] == "full_attention" || types[layer] == other_name);
    if (!attends.back() && !types.empty() && types[layer] != "linear_attention") {
      config.refuse("the layer type \"{}\" is not supported", types[layer]);
    }
  }
  return attends;
}

ModelDescription describe_qwen_hybrid(const Field& config, const DeltaRule& delta_rule, const AnyBranch& mlp,
                                      int draft_layers) {
  ModelDescription model = describe_stack(config);
  const Attention attention = describe_gated_attention(config, model);
  // Of Gated DeltaNet's output gate. Both names mean SiLU.
  if (config["output_gate_type"].string_or("") != "swish") config["output_gate_type"].expect(R"("silu")");
  for (const bool attends : attending_layers(config, model)) {
    model.add_layer(attends ? AnyBranch(attention) : delta_rule, mlp, PlainResidual{});
  }
  config.ignore({"mtp_use_dedicated_embeddings"});  // Drafts never change a result.
  if (config["mtp_num_hidden_layers"].integer_or(draft_layers) > 0) {
    model.draft = {.prefix = kQwenDraftPrefix};
    model.add_layer(attention, mlp, PlainResidual{});
  }
  return model;
}

void read_qwen_hybrid(GgufKeyReader& header) {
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

void read_qwen_hybrid_moe(GgufKeyReader& header) {
  read_qwen_hybrid(header);
  read_gguf_moe(header);
  header.pass_integer("expert_shared_feed_forward_length", "shared_expert_intermediate_size");
}

void write_qwen_hybrid(const ModelDescription& model, GgufKeyWriter& header) {
  write_gguf_swiglu_layers(model, header);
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

void write_rope_sections(const AttentionShape& shape, GgufKeyWriter& header) {
  const int pairs = shape.rotary_size / 2;
  header.integers("rope.dimension_sections", {(pairs + 2) / 3, (pairs + 1) / 3, pairs / 3, 0});
}

}  // namespace lockstep
