#include <array>
#include <string>

#include "model/families/family.h"

namespace lockstep {
namespace {

DeltaShape describe_delta(const Config& config) {
  const DeltaShape shape{.key_heads = config.count("linear_num_key_heads", kMaxHeads),
                         .value_heads = config.count("linear_num_value_heads", kMaxHeads),
                         .head_size = config.count("linear_key_head_dim", kMaxHeadSize)};
  if (shape.value_heads % shape.key_heads != 0) {
    config.refuse("{} linear value heads cannot share {} key heads", shape.value_heads, shape.key_heads);
  }
  if (config.count("linear_value_head_dim", kMaxHeadSize) != shape.head_size) {
    config.refuse("linear key and value heads of different sizes are not supported");
  }
  check_conv_taps(config, config.integer("linear_conv_kernel_dim", kConvTaps));
  return shape;
}

std::vector<std::string> layer_types(const Config& config, const ModelDescription& description) {
  const int layers = description.draft_index();
  std::vector<std::string> types = per_layer_texts(config, "layer_types", description);
  const int interval = config.count("full_attention_interval", kMaxLayers, 4);
  if (types.empty()) {
    for (int i = 1; i <= layers; ++i) types.emplace_back(i % interval == 0 ? "full_attention" : "linear_attention");
  }
  return types;
}

void check_fixed_settings(const Config& config) {
  config.expect("attn_output_gate", "true");
  // Of the delta rule's output gate. Both names mean SiLU.
  if (config.text("output_gate_type", "") != "swish") config.expect("output_gate_type", R"("silu")");
  // The recurrent state is always FP32, and drafts never change a result.
  config.ignore({"mamba_ssm_dtype", "mtp_use_dedicated_embeddings"});
}

// Takes layers that have their feed-forward, and turns most of them into Gated DeltaNet.
void make_hybrid(const Config& config, ModelDescription& description) {
  check_fixed_settings(config);
  const DeltaShape delta = describe_delta(config);
  for (LayerDescription& layer : description.layers) {
    std::get<AttentionShape>(layer.mixer).gated = true;
    layer.query_key_norms = true;
  }
  if (config.integer("mtp_num_hidden_layers", 0) > 0) description.draft_layer = description.layers.front();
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

ModelDescription describe_dense(const Config& config) {
  ModelDescription description = describe_attention_stack(config, kRotaryShare);
  add_plain_feed_forwards(config, description);
  make_hybrid(config, description);
  return description;
}

ModelDescription describe_sparse(const Config& config) {
  ModelDescription description = describe_attention_stack(config, kRotaryShare);
  config.expect("norm_topk_prob", "true");
  config.expect("decoder_sparse_step", "1");
  ExpertShape experts = describe_experts(config);
  experts.shared_width = config.count("shared_expert_intermediate_size", kMaxWidth);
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
