#include <array>
#include <cmath>
#include <string>

#include "formats/scalars.h"
#include "model/families/family.h"
#include "model/rope.h"

namespace lockstep {
namespace {

constexpr std::array kNames = std::to_array<TensorName>({
    {Role::kMixerBranchNorm, "post_attention_layernorm.weight", "post_attention_norm.weight"},
    {Role::kFeedForwardNorm, "pre_feedforward_layernorm.weight"},
    {Role::kFeedForwardBranchNorm, "post_feedforward_layernorm.weight", "post_ffw_norm.weight"},
    {Role::kLayerScale, "layer_scalar", "layer_output_scale.weight"},
    {Role::kPlainBranchNorm, "post_feedforward_layernorm_1.weight", "post_ffw_norm_1.weight"},
    {Role::kExpertBranchNorm, "post_feedforward_layernorm_2.weight", "post_ffw_norm_2.weight"},
    {Role::kExpertNorm, "pre_feedforward_layernorm_2.weight", "pre_ffw_norm_2.weight"},
    {Role::kRouterNorm, "router.scale", "ffn_gate_inp.scale"},
    {Role::kRouter, "router.proj.weight"},
    {Role::kExpertScales, "router.per_expert_scale"},
    {Role::kExpertGate, "experts.{}.gate_proj.weight"},
    {Role::kExpertUp, "experts.{}.up_proj.weight"},
    {Role::kExpertDown, "experts.{}.down_proj.weight"},
});

constexpr int kGlobalInterval = 6;

void refuse_unsupported_parts(const Field& config) {
  if (config["hidden_size_per_layer_input"].integer_or(0) > 0 || config["num_kv_shared_layers"].integer_or(0) > 0) {
    config.refuse("embeddings for each layer and shared keys, as in Gemma 4 E2B and E4B, are not supported");
  }
  if (config["use_bidirectional_attention"].string_or("") == "all") {
    config.refuse("\"use_bidirectional_attention\" is \"all\", but attention must be causal");
  }
  if (config["attention_bias"].boolean_or(false))
    config.refuse("attention biases are not supported in a Gemma 4 model");
  config.first_of({"hidden_activation", "hidden_act"}).expect(R"("gelu_pytorch_tanh")");
}

// transformers saves a global layer's own sizes under its number, with or without leading zeros.
Field own_settings(const Field& config, int layer) {
  const Field all = config["per_layer_config"];
  return all[all.has(std::to_string(layer)) ? std::to_string(layer) : fmt::format("{:02}", layer)];
}

// These concern parts that the model may lack; where it has them, they are read.
void ignore_settings_of_absent_parts(const Field& config, int layers) {
  config.ignore({"vocab_size_per_layer_input", "use_double_wide_mlp", "attention_k_eq_v", "global_head_dim", "head_dim",
                 "num_global_key_value_heads", "sliding_window", "num_experts", "top_k_experts",
                 "moe_intermediate_size", "expert_intermediate_size", "num_experts_per_tok"});
  config["rope_parameters"].ignore({"full_attention", "sliding_attention"});
  for (int layer = layers; layer < kMaxLayers && config.has("per_layer_config"); ++layer) {
    own_settings(config, layer).ignore({"*"});  // of a twin with fewer layers
  }
}

LayerDescription describe_layer(const Field& config, int index, const std::string& type,
                                ModelDescription& description) {
  const bool is_global = type == "full_attention";
  if (!is_global && type != "sliding_attention") config.refuse("the layer type \"{}\" is not supported", type);
  const bool values_from_keys = is_global && config["attention_k_eq_v"].boolean_or(false);
  AttentionShape shape{.heads = config["num_attention_heads"].count(kMaxHeads),
                       .kv_heads = config["num_key_value_heads"].count(kMaxHeads),
                       .head_size = is_global ? config["global_head_dim"].count(kMaxHeadSize, 512)
                                              : config["head_dim"].count(kMaxHeadSize),
                       .window = is_global ? 0 : config["sliding_window"].count(kMaxContext)};
  if (values_from_keys) shape.kv_heads = config["num_global_key_value_heads"].count(kMaxHeads, shape.kv_heads);
  const Field own = own_settings(config, index);
  shape.kv_heads = own["num_key_value_heads"].count(kMaxHeads, shape.kv_heads);
  shape.head_size = own["head_dim"].count(kMaxHeadSize, shape.head_size);
  check_shared_heads(config, shape);
  if (!config["rope_parameters"].has(type)) config.refuse("\"rope_parameters\" has no \"{}\"", type);
  const Field rope = config["rope_parameters"][type];
  (is_global ? description.rope : description.window_rope) = describe_rope(config, rope, 1, shape);
  return {.mixer = shape,
          .query_key_norms = true,
          .value_norm = true,
          .values_from_keys = values_from_keys,
          .feed_forward_width = config["intermediate_size"].count(kMaxWidth),
          .residual = Residual::kNormed};
}

ModelDescription describe(const Field& config) {
  refuse_unsupported_parts(config);
  ModelDescription description = describe_stack(config);
  description.tied_embeddings = config["tie_word_embeddings"].boolean_or(true);
  description.gating = {Activation::kGelu};
  description.logit_cap = static_cast<float>(config["final_logit_softcapping"].real(0));
  // The model was trained with the factor rounded to its weights' type.
  const float scale = std::sqrt(static_cast<float>(description.hidden));
  description.embedding_scale =
      config[config.has("dtype") ? "dtype" : "torch_dtype"].string_or("") == "float32" ? scale : round_to_bf16(scale);

  const std::vector<std::string> types = per_layer_texts(config, "layer_types", description);
  for (int index = 0; index < description.draft_index(); ++index) {
    const bool is_usually_global = (index + 1) % kGlobalInterval == 0 || index + 1 == description.draft_index();
    const std::string type = !types.empty() ? types[index] : is_usually_global ? "full_attention" : "sliding_attention";
    LayerDescription& layer = description.layers[index] = describe_layer(config, index, type, description);
    if (!config["enable_moe_block"].boolean_or(false)) continue;
    ExpertShape experts = describe_experts(config);
    experts.gating = description.gating;
    layer.experts = experts;
  }
  ignore_settings_of_absent_parts(config, description.draft_index());
  return description;
}

}  // namespace

const Family kGemma4{.name = "Gemma 4",
                     .model_type = "gemma4",
                     .transformers_class = "Gemma4ForCausalLM",
                     .gguf_architecture = "gemma4",
                     .describe = describe,
                     .has_windows = true,
                     .names = kNames};

}  // namespace lockstep
