// A GGUF file's settings under the keys of a config.json, so that each family describes itself once.
#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>

#include "model/families/family.h"
#include "model/files/generation_settings.h"
#include "model/files/gguf_keys.h"
#include "model/files/gguf_settings.h"
#include "model/rope.h"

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
    {"rope.scale_linear", "factor"},
    {"rope.scaling.factor", "factor"},
    {"rope.scaling.original_context_length", "original_max_position_embeddings"},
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

class Translator {
 public:
  Translator(const GgufMetadata& metadata, GgufKeys& keys, const std::string& source)
      : metadata_(metadata), keys_(keys), source_(source) {}

  Json translate(const Family& family, int vocabulary) && {
    config_ = {{"model_type", family.model_type}, {"vocab_size", vocabulary}};
    if (family.has_windows) add_window_layers();
    if (metadata_.contains(keys_.name("attention.kv_lora_rank"))) add_latent_settings();
    add_plain_keys();
    const auto bounded = [](int64_t count) { return std::clamp<int64_t>(count, 0, INT32_MAX); };
    const int64_t layers = bounded(metadata_.get_integer(keys_.read("block_count"))) -
                           bounded(config_.value("mtp_num_hidden_layers", int64_t{0}));
    config_["num_hidden_layers"] = layers;
    config_["rms_norm_eps"] = metadata_.get_real(keys_.read("attention.layer_norm_rms_epsilon"));
    config_["norm_topk_prob"] = metadata_.find_bool(keys_.pass("expert_weights_norm", "norm_topk_prob")).value_or(true);
    config_["enable_moe_block"] = config_.value("num_experts", int64_t{0}) > 0;
    const double even_share = config_.value("hidden_size", 0.0) / config_.value("num_attention_heads", 1.0);
    const double head_size = config_.value("head_dim", even_share);
    config_["rope_parameters"] = family.has_windows
                                     ? Json{{"full_attention", rope_settings(config_["global_head_dim"].get<double>())},
                                            {"sliding_attention", window_rope_settings(head_size)}}
                                     : rope_settings(head_size);
    const auto recurrent = metadata_.integers(keys_.read("attention.recurrent_layers"));
    for (int64_t layer = 0; layer < std::min<int64_t>(layers, std::ssize(recurrent)); ++layer) {
      config_["layer_types"].push_back(recurrent[layer] != 0 ? "linear_attention" : "full_attention");
    }
    return std::move(config_);
  }

 private:
  std::optional<double> real(const char* key) { return metadata_.find_real(keys_.read(key)); }

  void add_plain_keys() {
    config_["routed_scaling_factor"] = 1;  // llama.cpp's default, whatever the family's
    for (const KeyPair& key : kRealKeys) {
      if (const auto value = metadata_.find_real(keys_.pass(key.gguf, key.config))) config_[key.config] = *value;
    }
    for (const KeyPair& key : kIntegerKeys) {
      const std::string name = keys_.pass(key.gguf, key.config);
      if (config_.contains(key.config)) continue;
      const auto value = uniform_integer(metadata_, name, source_);
      if (value) config_[key.config] = *value;
      if (!value && key.required) fail("{}: the key {} is missing", source_, name);
    }
  }

  Json rope_settings(double head_size) {
    Json rope = Json::object();
    for (const KeyPair& key : kRopeKeys) {
      if (const auto value = real(key.gguf); value.value_or(0) != 0) rope[key.config] = *value;
    }
    // As in llama.cpp, a factor without a type is linear, and a type without a factor scales nothing.
    const std::string type = metadata_.find_string(keys_.read("rope.scaling.type")).value_or("linear");
    const bool is_plain = type == "none" || (type == "linear" && !rope.contains("factor"));
    rope["rope_type"] = is_plain ? "default" : type;
    if (is_plain) rope.erase("factor");
    if (type == "yarn") {
      rope["attention_factor"] = yarn_scale(default_yarn_scale(rope.value("factor", 1.0F)));
      rope["truncate"] = metadata_.find_bool(keys_.read("rope.scaling.yarn_truncate")).value_or(true);
    }
    if (const auto rotary = real("rope.dimension_count")) rope["partial_rotary_factor"] = *rotary / head_size;
    return rope;
  }

  // Our files give the whole scale as "yarn_attn_factor". llama.cpp does not read that key, and its converter fills it
  // from either of two config keys: "attention_factor", which is the whole scale, or "attn_factor", which transformers
  // ignores. The latter is set to cancel YaRN's own scale, so that value can be told; most others cannot.
  double yarn_scale(float usual) {
    const auto stated = real("rope.scaling.yarn_attn_factor");
    const double multiplier = real("rope.scaling.attn_factor").value_or(1);
    if (stated && is_written_by_us()) return *stated;
    const auto is_near = [](double a, double b) { return std::abs(a / b - 1) < 2e-3; };
    if (stated && !is_near(*stated, usual) && !is_near(*stated, 1 / usual)) {
      fail(
          "{}: {} is {:.4}, and the file does not say whether that is the model's \"attention_factor\", which counts, "
          "or "
          "its \"attn_factor\", which does not; use the model's folder, or convert it with `lockstep quantize`",
          source_, keys_.name("rope.scaling.yarn_attn_factor"), *stated);
    }
    return usual * multiplier;
  }

  // llama.cpp's converter always writes the first of these keys. We never do, and always write the others.
  bool is_written_by_us() const {
    return !metadata_.contains("general.type") && metadata_.contains(keys_.name("rope.scaling.yarn_beta_fast")) &&
           metadata_.contains(keys_.name("rope.scaling.yarn_beta_slow"));
  }

  Json window_rope_settings(double head_size) {
    return {{"rope_theta", real("rope.freq_base_swa").value_or(1e4)},
            {"partial_rotary_factor", real("rope.dimension_count_swa").value_or(head_size) / head_size}};
  }

  // Where only some layers have a window, the plain keys describe the others.
  void add_window_layers() {
    const auto has_window = metadata_.integers(keys_.read("attention.sliding_window_pattern"));
    const auto kv_heads = metadata_.integers(keys_.read("attention.head_count_kv"));
    for (size_t layer = 0; layer < has_window.size(); ++layer) {
      config_["layer_types"].push_back(has_window[layer] != 0 ? "sliding_attention" : "full_attention");
      if (kv_heads.empty()) continue;
      const int64_t heads = kv_heads[std::min(layer, kv_heads.size() - 1)];
      config_["num_key_value_heads"] = heads;
      config_["per_layer_config"][std::to_string(layer)]["num_key_value_heads"] = heads;
    }
    config_["attention_k_eq_v"] = true;  // until a layer's tensors say otherwise
    config_["global_head_dim"] = metadata_.get_integer(keys_.read("attention.key_length"));
    config_["head_dim"] = metadata_.get_integer(keys_.read("attention.key_length_swa"));
  }

  // A layer without key heads is linear.
  void add_latent_settings() {
    for (const int64_t heads : metadata_.integers(keys_.read("attention.head_count_kv"))) {
      config_["layer_types"].push_back(heads == 0 ? "linear_attention" : "full_attention");
    }
    const double shared = metadata_.get_real(keys_.read("rope.dimension_count"));
    config_["qk_rope_head_dim"] = shared;
    config_["qk_nope_head_dim"] = metadata_.get_real(keys_.read("attention.key_length_mla")) - shared;
    config_["linear_num_heads"] = metadata_.get_integer(keys_.read("attention.head_count"));
    const int64_t gating = metadata_.find_integer(keys_.read("expert_gating_func")).value_or(kGgufSigmoid);
    if (gating != kGgufSigmoid) config_["scoring_func"] = fmt::format("expert_gating_func {}", gating);
  }

  const GgufMetadata& metadata_;
  GgufKeys& keys_;
  const std::string& source_;
  Json config_;
};

}  // namespace

Model describe_gguf(const GgufMetadata& metadata, int vocabulary, const std::string& path) {
  const Family& family = gguf_family(metadata.find_string("general.architecture").value_or(""), path);
  GgufKeys keys(metadata, family.gguf_architecture, path);
  keys.refuse_other_kinds_of_model();
  Model model{.path = path};
  model.config = std::make_shared<Field>(Translator(metadata, keys, path).translate(family, vocabulary), path);
  model.description = describe_model(*model.config);
  keys.refuse_unknown_keys(*model.config);
  read_gguf_generation_settings(metadata, model);
  return model;
}

}  // namespace lockstep
