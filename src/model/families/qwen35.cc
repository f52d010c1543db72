#include <array>
#include <string>

#include "model/families/family.h"

namespace lockstep {
namespace {

DeltaShape describe_delta(const Field& config) {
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
  return shape;
}

std::vector<std::string> layer_types(const Field& config, const ModelDescription& description) {
  const int layers = description.draft_index();
  std::vector<std::string> types = per_layer_texts(config, "layer_types", description);
  const int interval = config["full_attention_interval"].count(kMaxLayers, 4);
  if (types.empty()) {
    for (int i = 1; i <= layers; ++i) types.emplace_back(i % interval == 0 ? "full_attention" : "linear_attention");
  }
  return types;
}

void check_fixed_settings(const Field& config) {
  config["attn_output_gate"].expect("true");
  // Of the delta rule's output gate. Both names mean SiLU.
  if (config["output_gate_type"].string_or("") != "swish") config["output_gate_type"].expect(R"("silu")");
  // The recurrent state is always FP32, and drafts never change a result.
  config.ignore({"mamba_ssm_dtype", "mtp_use_dedicated_embeddings"});
}

// Takes layers that have their feed-forward, and turns most of them into Gated DeltaNet.
void make_hybrid(const Field& config, ModelDescription& description) {
  check_fixed_settings(config);
  const DeltaShape delta = describe_delta(config);
  for (LayerDescription& layer : description.layers) {
    std::get<AttentionShape>(layer.mixer).gated = true;
    layer.query_key_norms = true;
  }
  if (config["mtp_num_hidden_layers"].integer_or(0) > 0) description.draft_layer = description.layers.front();
  const std::vector<std::string> types = layer_types(config, description);
  for (size_t index = 0; index < types.size(); ++index) {
    if (types[index] == "full_attention") continue;
    if (types[index] != "linear_attention") config.refuse("the layer type \"{}\" is not supported", types[index]);
    LayerDescription& layer = description.layers[index];
    layer = {.mixer = delta, .feed_forward_width = layer.feed_forward_width, .experts = layer.experts};
  }
}

constexpr double kRotaryShare = 0.25;
constexpr std::array kNames = {TensorName{Role::kFeedForwardNorm, "", "post_attention_norm.weight"}};

ModelDescription describe_dense(const Field& config) {
  ModelDescription description = describe_attention_stack(config, kRotaryShare);
  add_plain_feed_forwards(config, description);
  make_hybrid(config, description);
  return description;
}

ModelDescription describe_sparse(const Field& config) {
  ModelDescription description = describe_attention_stack(config, kRotaryShare);
  config["norm_topk_prob"].expect("true");
  config["decoder_sparse_step"].expect("1");
  ExpertShape experts = describe_experts(config);
  experts.shared_width = config["shared_expert_intermediate_size"].count(kMaxWidth);
  for (LayerDescription& layer : description.layers) layer.experts = experts;
  make_hybrid(config, description);
  return description;
}

}  // namespace

const Family kQwen35{.name = "Qwen3.5",
                     .model_type = "qwen3_5",
                     .transformers_class = "Qwen3_5ForCausalLM",
                     .gguf_architecture = "qwen35",
                     .describe = describe_dense,
                     .zero_centred_norms = true,
                     .names = kNames};

const Family kQwen35Moe{.name = "Qwen3.5-MoE",
                        .model_type = "qwen3_5_moe",
                        .transformers_class = "Qwen3_5MoeForCausalLM",
                        .gguf_architecture = "qwen35moe",
                        .describe = describe_sparse,
                        .zero_centred_norms = true,
                        .names = kNames};

}  // namespace lockstep
