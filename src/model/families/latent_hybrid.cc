#include "model/families/latent_hybrid.h"

#include <algorithm>
#include <cmath>

namespace lockstep {
namespace {

DeltaShape describe_kda(const Config& config, float usual_floor) {
  // Released configs nest what transformers keeps at the top.
  const Config nested = config.child("linear_attn_config");
  const int heads =
      nested.has("num_heads") ? nested.count("num_heads", kMaxHeads) : config.count("linear_num_heads", kMaxHeads);
  const int size =
      nested.has("head_dim") ? nested.count("head_dim", kMaxHeadSize) : config.count("linear_head_dim", kMaxHeadSize);
  check_conv_taps(config,
                  nested.integer("short_conv_kernel_size", config.integer("linear_conv_kernel_dim", kConvTaps)));
  const double floor = nested.real("gate_lower_bound",
                                   config.real("linear_lower_bound", nested.flag("safe_gate", true) ? usual_floor : 0));
  if (floor > 0) config.refuse("the lower bound of the decay's logarithm cannot be {}", floor);
  return {.key_heads = heads,
          .value_heads = heads,
          .head_size = size,
          .gate_rank = size,
          .decay_floor = static_cast<float>(floor)};
}

LatentShape describe_latent(const Config& config) {
  if (!config.flag("mla_use_nope", true)) config.refuse("latent attention with RoPE is not supported");
  if (config.flag("attention_bias", false)) config.refuse("latent attention with biases is not supported");
  LatentShape shape{.heads = config.count("num_attention_heads", kMaxHeads),
                    .latent_size = config.count("kv_lora_rank", kMaxHeadSize),
                    .key_size = config.count("qk_nope_head_dim", kMaxHeadSize),
                    .shared_size = config.count_or_zero("qk_rope_head_dim", kMaxHeadSize),
                    .value_size = config.count("v_head_dim", kMaxHeadSize)};
  shape.score_scale = static_cast<float>(1 / std::sqrt(shape.key_size + shape.shared_size));
  return shape;
}

ExpertShape describe_sigmoid_experts(const Config& config, const Gating& gating) {
  const std::string scoring = config.text(config.first_of({"scoring_func", "moe_router_activation_func"}), "sigmoid");
  if (scoring != "sigmoid") config.refuse("routing by \"{}\" is not supported here, only by sigmoid", scoring);
  if (config.integer("topk_group", 1) < config.integer(config.first_of({"n_group", "num_expert_group"}), 1)) {
    config.refuse("routing among groups of experts is not supported");
  }
  ExpertShape shape = describe_experts(config);
  shape.shared_width = shape.width * config.count_or_zero(config.first_of({"n_shared_experts", "num_shared_experts"}),
                                                          kMaxWidth / shape.width);
  shape.renormalize = config.flag(config.first_of({"norm_topk_prob", "moe_renormalize"}), true);
  shape.scoring = Scoring::kSigmoid;
  shape.routed_scale = static_cast<float>(config.positive("routed_scaling_factor", 1));
  shape.shared_gated = false;
  shape.gating = gating;
  return shape;
}

bool is_linear(const Config& config, const std::vector<std::string>& types, int index, int first_listed) {
  if (types.empty()) {
    const std::vector<int> listed = config.child("linear_attn_config").integers("kda_layers");
    if (listed.empty()) config.refuse("\"layer_types\" is missing");
    return std::ranges::count(listed, index + first_listed) > 0;
  }
  const std::string& type = types[index];
  if (type != "linear_attention" && type != "full_attention" && type != "deepseek_sparse_attention") {
    config.refuse("the layer type \"{}\" is not supported", type);
  }
  return type == "linear_attention";
}

}  // namespace

LayerDescription describe_sparse_latent_layer(const Config& config, const Gating& gating) {
  return {.mixer = describe_latent(config),
          .query_rank = config.count_or_zero("q_lora_rank", kMaxWidth),
          .experts = describe_sigmoid_experts(config, gating)};
}

ModelDescription describe_latent_hybrid(const Config& config, const LatentHybridDefaults& defaults) {
  ModelDescription description = describe_stack(config);
  if (description.gating.activation != Activation::kSilu) config.refuse("the activation must be SiLU");
  description.gating = defaults.gating;
  const std::vector<std::string> mixers = per_layer_texts(config, "layer_types", description);
  const std::vector<std::string> feed_forwards = per_layer_texts(config, "mlp_layer_types", description);
  for (int index = 0; index < description.draft_index(); ++index) {
    LayerDescription& layer = description.layers[index] = describe_sparse_latent_layer(config, defaults.gating);
    if (is_linear(config, mixers, index, defaults.first_listed_layer)) {
      layer = {.mixer = describe_kda(config, defaults.decay_floor), .experts = layer.experts};
    }
    const bool is_dense =
        feed_forwards.empty() ? index < config.integer("first_k_dense_replace", 0) : feed_forwards[index] == "dense";
    if (is_dense) layer.experts.reset();
  }
  add_plain_feed_forwards(config, description);
  return description;
}

}  // namespace lockstep
