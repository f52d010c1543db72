#include "model/families/latent_hybrid.h"

#include <algorithm>
#include <cmath>

namespace lockstep {
namespace {

constexpr int kGgufSigmoid = 2;  // as `expert_gating_func`

// As in transformers, null means no bound, unless "safe_gate" asks for the usual one.
double describe_decay_floor(const Field& config, const Field& nested, float usual) {
  const double unset = config.has("linear_attn_config") && nested["safe_gate"].boolean_or(true) ? usual : 0;
  const double outer = config["linear_lower_bound"].real(config.is_null("linear_lower_bound") ? unset : usual);
  return nested["gate_lower_bound"].real(nested.is_null("gate_lower_bound") ? unset : outer);
}

DeltaRule describe_kda(const Field& config, float usual_floor) {
  // Released configs nest what transformers keeps at the top, and the nested value wins.
  const Field nested = config["linear_attn_config"];
  config.ignore({"linear_num_heads", "linear_head_dim"});
  nested.ignore({"kda_layers", "full_attn_layers"});  // beside "layer_types"
  const int heads =
      nested.has("num_heads") ? nested["num_heads"].count(kMaxHeads) : config["linear_num_heads"].count(kMaxHeads);
  const int size =
      nested.has("head_dim") ? nested["head_dim"].count(kMaxHeadSize) : config["linear_head_dim"].count(kMaxHeadSize);
  check_conv_taps(config,
                  nested["short_conv_kernel_size"].integer_or(config["linear_conv_kernel_dim"].integer_or(kConvTaps)));
  const double floor = describe_decay_floor(config, nested, usual_floor);
  if (floor > 0) config.refuse("the lower bound of the decay's logarithm cannot be {}", floor);
  return {{.key_heads = heads,
           .value_heads = heads,
           .head_size = size,
           .gate_rank = size,
           .decay_floor = static_cast<float>(floor)}};
}

bool is_linear(const Field& config, const std::vector<std::string>& types, int index, const LatentHybrid& parts) {
  if (types.empty()) {
    const std::vector<int> listed = config["linear_attn_config"]["kda_layers"].integers();
    if (listed.empty()) config.refuse("\"layer_types\" is missing");
    return std::ranges::count(listed, index + parts.first_listed_layer) > 0;
  }
  const std::string& type = types[index];
  const bool is_indexed = type == "indexed_attention" || type == "deepseek_sparse_attention";
  if (type != "linear_attention" && type != "full_attention" && !(is_indexed && parts.mla.shape.indexer.heads > 0)) {
    config.refuse("the layer type \"{}\" is not supported", type);
  }
  return type == "linear_attention";
}

void write_mla(const Mla& mla, GgufKeyWriter& header) {
  const LatentShape& shape = mla.shape;
  header.integer("attention.head_count", shape.heads);
  if (mla.query_rank > 0) header.integer("attention.q_lora_rank", mla.query_rank);
  header.integer("attention.kv_lora_rank", shape.latent_size);
  header.integer("attention.key_length", shape.latent_size + shape.shared_size);
  header.integer("attention.value_length", shape.latent_size);
  header.integer("attention.key_length_mla", shape.key_size + shape.shared_size);
  header.integer("attention.value_length_mla", shape.value_size);
  header.rope({}, {.rotary_size = shape.shared_size});
}

}  // namespace

Mla describe_mla(const Field& config) {
  if (!config["mla_use_nope"].boolean_or(true)) config.refuse("latent attention with RoPE is not supported");
  if (config["attention_bias"].boolean_or(false)) config.refuse("latent attention with biases is not supported");
  // No dimension turns, and the other sizes follow from those that are read.
  for (const char* key : {"rope_parameters", "rope_scaling"}) {
    config[key]["rope_type"].expect(R"("default")");
    config[key].ignore({"rope_theta"});
  }
  config.ignore({"rope_theta", "head_dim", "qk_head_dim", "num_key_value_heads"});
  LatentShape shape{.heads = config["num_attention_heads"].count(kMaxHeads),
                    .latent_size = config["kv_lora_rank"].count(kMaxHeadSize),
                    .key_size = config["qk_nope_head_dim"].count(kMaxHeadSize),
                    .shared_size = config["qk_rope_head_dim"].count_or_zero(kMaxHeadSize),
                    .value_size = config["v_head_dim"].count(kMaxHeadSize)};
  shape.score_scale = static_cast<float>(1 / std::sqrt(shape.key_size + shape.shared_size));
  return {.shape = shape, .query_rank = config["q_lora_rank"].count_or_zero(kMaxWidth)};
}

Moe describe_sigmoid_moe(const Field& config, float usual_scale) {
  const std::string scoring = config.first_of({"scoring_func", "moe_router_activation_func"}).string_or("sigmoid");
  if (scoring != "sigmoid") config.refuse("routing by \"{}\" is not supported here, only by sigmoid", scoring);
  if (config["topk_group"].integer_or(1) < config.first_of({"n_group", "num_expert_group"}).integer_or(1)) {
    config.refuse("routing among groups of experts is not supported");
  }
  config["topk_method"].expect(R"("noaux_tc")");
  config["moe_layer_freq"].expect("1");
  config.ignore({"use_grouped_topk", "moe_router_dtype"});  // There is one group, and routing is in FP32.
  ExpertShape shape = describe_moe(config).shape;
  if (shape.gating.activation != Activation::kSilu) config.refuse("the activation must be SiLU");
  shape.shared_width =
      shape.width * config.first_of({"n_shared_experts", "num_shared_experts"}).count_or_zero(kMaxWidth / shape.width);
  shape.renormalize = config.first_of({"norm_topk_prob", "moe_renormalize"}).boolean_or(true);
  shape.scoring = Scoring::kSigmoid;
  shape.routed_scale = static_cast<float>(config["routed_scaling_factor"].positive(usual_scale));
  shape.shared_gated = false;
  return {shape};
}

ModelDescription describe_latent_hybrid(const Field& config, const LatentHybrid& parts) {
  ModelDescription model = describe_stack(config);
  model.norm_epsilon = static_cast<float>(config["rms_norm_eps"].positive(kLatentHybridEpsilon));
  const int dense_layers = config["first_k_dense_replace"].integer_or(0);
  const std::vector<std::string> mixers = per_layer_texts(config, "layer_types", model);
  const std::vector<std::string> mlps = per_layer_texts(config, "mlp_layer_types", model);
  for (int layer = 0; layer < model.layers; ++layer) {
    const std::string kind = !mlps.empty() ? mlps[layer] : layer < dense_layers ? "dense" : "sparse";
    if (kind != "dense" && kind != "sparse")
      config.refuse("\"mlp_layer_types\" has \"{}\", which is not supported", kind);
    model.add_layer(
        is_linear(config, mixers, layer, parts) ? AnyBranch(describe_kda(config, parts.usual_decay_floor)) : parts.mla,
        kind == "dense" ? AnyBranch(Mlp{describe_mlp(config).width, parts.moe.shape.gating}) : parts.moe,
        parts.residual);
  }
  return model;
}

void cut_layer_numbers(const Field& whole, int layers, Json& cut) {
  for (const char* key : {"kda_layers", "full_attn_layers"}) {
    std::vector<int> listed = whole["linear_attn_config"][key].integers();
    if (std::erase_if(listed, [&](int layer) { return layer > layers; }) > 0) cut["linear_attn_config"][key] = listed;
  }
}

void read_gguf_latent_hybrid(GgufKeyReader& header) {
  const GgufMetadata& metadata = header.metadata;
  Json& config = header.config;
  read_gguf_attention(header);
  // A layer without key heads is linear. The list may go on to the MTP head.
  const auto kv_heads = metadata.integers(header.use("attention.head_count_kv"));
  const auto layers = config["num_hidden_layers"].get<int64_t>();
  for (int64_t layer = 0; layer < std::min<int64_t>(layers, std::ssize(kv_heads)); ++layer) {
    config["layer_types"].push_back(kv_heads[layer] == 0 ? "linear_attention" : "full_attention");
  }
  const double shared = metadata.get_real(header.use("rope.dimension_count"));
  config["qk_rope_head_dim"] = shared;
  config["qk_nope_head_dim"] = metadata.get_real(header.use("attention.key_length_mla")) - shared;
  header.pass_integer("attention.value_length_mla", "v_head_dim");
  header.pass_integer("attention.q_lora_rank", "q_lora_rank");
  header.pass_integer("attention.kv_lora_rank", "kv_lora_rank");
  header.pass_integer("attention.head_count", "linear_num_heads");
  header.pass_integer("kda.head_dim", "linear_head_dim");
  header.pass_integer("ssm.conv_kernel", "linear_conv_kernel_dim");

  read_gguf_moe(header);
  header.pass_integer("leading_dense_block_count", "first_k_dense_replace");
  header.pass_integer("expert_shared_count", "n_shared_experts");
  header.pass_integer("expert_group_count", "n_group");
  header.pass_integer("expert_group_used_count", "topk_group");
  config["routed_scaling_factor"] = header.real("expert_weights_scale").value_or(1);
  config["norm_topk_prob"] = metadata.find_bool(header.use("expert_weights_norm")).value_or(true);
  const int64_t gating = metadata.find_integer(header.use("expert_gating_func")).value_or(kGgufSigmoid);
  if (gating != kGgufSigmoid) config["scoring_func"] = fmt::format("expert_gating_func {}", gating);
}

void write_gguf_latent_hybrid(const ModelDescription& model, GgufKeyWriter& header) {
  write_gguf_swiglu_layers(model, header);
  std::vector<int64_t> kv_heads;
  for (const Sublayer& sublayer : model.sublayers) {
    if (const auto* mla = sublayer.branch.as<Mla>()) {
      kv_heads.push_back(1);
      write_mla(*mla, header);
    } else if (const auto* kda = sublayer.branch.as<DeltaRule>()) {
      kv_heads.push_back(0);
      header.integer("ssm.conv_kernel", kConvTaps);
      header.integer("kda.head_dim", kda->shape.head_size);
    } else if (const auto* moe = sublayer.branch.as<Moe>()) {
      header.integer("expert_gating_func", kGgufSigmoid);
      header.integer("expert_shared_count", moe->shape.shared_width / moe->shape.width);
      header.real("expert_weights_scale", moe->shape.routed_scale);
    }
  }
  header.integers("attention.head_count_kv", kv_heads);
  const std::vector<const Mlp*> dense = model.branches<Mlp>(Place::kMlp);
  header.integer("leading_dense_block_count", std::ranges::find(dense, nullptr) - dense.begin());
}

}  // namespace lockstep
