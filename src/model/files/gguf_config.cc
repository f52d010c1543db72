#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "model/families/family.h"
#include "model/files/gguf_settings.h"

namespace lockstep {
namespace {

struct KeyPair {
  const char* gguf;  // after "ARCHITECTURE."
  const char* config;
  bool required = false;
};

constexpr std::array kIntegerKeys = std::to_array<KeyPair>({
    {"embedding_length", "hidden_size", true},
    {"context_length", "max_position_embeddings", true},
    {"attention.head_count", "num_attention_heads", true},
    {"attention.head_count_kv", "num_key_value_heads"},
    {"attention.key_length", "head_dim"},
    {"attention.sliding_window", "sliding_window"},
    {"feed_forward_length", "intermediate_size"},
    {"nextn_predict_layers", "mtp_num_hidden_layers"},
    {"full_attention_interval", "full_attention_interval"},
    {"ssm.group_count", "linear_num_key_heads"},
    {"ssm.time_step_rank", "linear_num_value_heads"},
    {"ssm.state_size", "linear_key_head_dim"},
    {"ssm.state_size", "linear_value_head_dim"},
    {"ssm.conv_kernel", "linear_conv_kernel_dim"},
    {"expert_count", "num_experts"},
    {"expert_used_count", "num_experts_per_tok"},
    {"expert_feed_forward_length", "moe_intermediate_size"},
    {"expert_shared_feed_forward_length", "shared_expert_intermediate_size"},
    {"expert_shared_count", "n_shared_experts"},
    {"expert_group_count", "n_group"},
    {"expert_group_used_count", "topk_group"},
    {"leading_dense_block_count", "first_k_dense_replace"},
    {"attention.q_lora_rank", "q_lora_rank"},
    {"attention.kv_lora_rank", "kv_lora_rank"},
    {"attention.value_length_mla", "v_head_dim"},
    {"kda.head_dim", "linear_head_dim"},
    {"attention.shared_kv_layers", "num_kv_shared_layers"},
    {"embedding_length_per_layer_input", "hidden_size_per_layer_input"},
});

constexpr std::array kRealKeys = std::to_array<KeyPair>({
    {"expert_weights_scale", "routed_scaling_factor"},
    {"final_logit_softcapping", "final_logit_softcapping"},
});

constexpr std::array kRopeKeys = std::to_array<KeyPair>({
    {"rope.freq_base", "rope_theta"},
    {"rope.scaling.factor", "factor"},
    {"rope.scaling.original_context_length", "original_max_position_embeddings"},
    {"rope.scaling.yarn_attn_factor", "attention_factor"},
    {"rope.scaling.yarn_beta_fast", "beta_fast"},
    {"rope.scaling.yarn_beta_slow", "beta_slow"},
});

// Some writers give a value per layer, with 0 for the layers that it does not concern.
std::optional<int64_t> uniform_integer(const GgufMetadata& metadata, const std::string& key,
                                       const std::string& source) {
  std::optional<int64_t> found;
  for (const int64_t value : metadata.integers(key)) {
    if (value != 0 && found.value_or(0) != 0 && value != found) fail("{}: {} differs between layers", source, key);
    if (found.value_or(0) == 0) found = value;
  }
  return found;
}

Json rope_settings(const GgufMetadata& metadata, const std::string& prefix, const Json& config) {
  Json rope = Json::object();
  for (const KeyPair& key : kRopeKeys) {
    if (const auto value = metadata.find_real(prefix + key.gguf)) rope[key.config] = *value;
  }
  // As in llama.cpp, a factor without a type is linear.
  const bool has_factor = rope.value("factor", 0.0) != 0;
  const std::string type = metadata.find_string(prefix + "rope.scaling.type").value_or(has_factor ? "linear" : "none");
  rope["rope_type"] = type == "none" ? "default" : type;
  if (const auto rotary = metadata.find_real(prefix + "rope.dimension_count")) {
    const double even_share = config.value("hidden_size", 0.0) / config.value("num_attention_heads", 1.0);
    rope["partial_rotary_factor"] = *rotary / config.value("head_dim", even_share);
  }
  return rope;
}

// Where only some layers have a window, the plain keys describe the others.
void add_window_settings(const GgufMetadata& metadata, const std::string& prefix, Json& config) {
  const auto has_window = metadata.integers(prefix + "attention.sliding_window_pattern");
  const auto kv_heads = metadata.integers(prefix + "attention.head_count_kv");
  for (size_t layer = 0; layer < has_window.size(); ++layer) {
    config["layer_types"].push_back(has_window[layer] != 0 ? "sliding_attention" : "full_attention");
    if (kv_heads.empty()) continue;
    const int64_t heads = kv_heads[std::min(layer, kv_heads.size() - 1)];
    config["num_key_value_heads"] = config["per_layer_config"][std::to_string(layer)]["num_key_value_heads"] = heads;
  }
  config["attention_k_eq_v"] = true;  // until a layer's tensors say otherwise
  config["global_head_dim"] = metadata.get_integer(prefix + "attention.key_length");
  config["head_dim"] = metadata.get_integer(prefix + "attention.key_length_swa");
  const auto rope = [&](const char* key) {
    return Json{{"rope_theta", metadata.find_real(prefix + key).value_or(1e4)}};
  };
  config["rope_parameters"] = {{"full_attention", rope("rope.freq_base")},
                               {"sliding_attention", rope("rope.freq_base_swa")}};
}

// A layer without key heads is linear.
void add_latent_settings(const GgufMetadata& metadata, const std::string& prefix, Json& config) {
  for (const int64_t heads : metadata.integers(prefix + "attention.head_count_kv")) {
    config["layer_types"].push_back(heads == 0 ? "linear_attention" : "full_attention");
  }
  const double shared = metadata.get_real(prefix + "rope.dimension_count");
  config["qk_rope_head_dim"] = shared;
  config["qk_nope_head_dim"] = metadata.get_real(prefix + "attention.key_length_mla") - shared;
  config["linear_num_heads"] = metadata.get_integer(prefix + "attention.head_count");
  if (metadata.find_integer(prefix + "expert_gating_func").value_or(kGgufSigmoid) != kGgufSigmoid)
    config["scoring_func"] = "softmax";
}

}  // namespace

Config config_from_gguf(const GgufMetadata& metadata, int vocabulary, const std::string& source) {
  const Family& family = gguf_family(metadata.get_string("general.architecture"), source);
  const std::string prefix = std::string(family.gguf_architecture) + ".";
  Json config = {{"model_type", family.model_type}, {"vocab_size", vocabulary}};
  if (metadata.contains(prefix + "attention.key_length_swa")) add_window_settings(metadata, prefix, config);
  if (metadata.contains(prefix + "attention.kv_lora_rank")) add_latent_settings(metadata, prefix, config);
  for (const KeyPair& key : kRealKeys) {
    if (const auto value = metadata.find_real(prefix + key.gguf)) config[key.config] = *value;
  }
  for (const KeyPair& key : kIntegerKeys) {
    if (config.contains(key.config)) continue;
    const auto value = uniform_integer(metadata, prefix + key.gguf, source);
    if (value) config[key.config] = *value;
    if (!value && key.required) fail("{}: the key {}{} is missing", source, prefix, key.gguf);
  }
  const auto bounded = [](int64_t count) { return std::clamp<int64_t>(count, 0, INT32_MAX); };
  const int64_t layers = bounded(metadata.get_integer(prefix + "block_count")) -
                         bounded(config.value("mtp_num_hidden_layers", int64_t{0}));
  config["num_hidden_layers"] = layers;
  config["rms_norm_eps"] = metadata.get_real(prefix + "attention.layer_norm_rms_epsilon");
  config["norm_topk_prob"] = metadata.find_bool(prefix + "expert_weights_norm").value_or(true);
  config["enable_moe_block"] = config.value("num_experts", int64_t{0}) > 0;
  if (!config.contains("rope_parameters")) config["rope_parameters"] = rope_settings(metadata, prefix, config);
  const auto recurrent = metadata.integers(prefix + "attention.recurrent_layers");
  for (int64_t layer = 0; layer < std::min<int64_t>(layers, std::ssize(recurrent)); ++layer) {
    config["layer_types"].push_back(recurrent[layer] != 0 ? "linear_attention" : "full_attention");
  }
  return {std::move(config), source};
}

}  // namespace lockstep
