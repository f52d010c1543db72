#include "model/files/gguf_settings.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>

#include "model/families/family.h"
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

// Writes keys under the model's architecture.
class SettingsWriter {
 public:
  SettingsWriter(GgufMetadata& metadata, const ModelDescription& model)
      : metadata_(metadata), model_(model), prefix_(std::string(model.family->gguf_architecture) + ".") {}

  void write() {
    integer("block_count", model_.layer_count(true));
    if (model_.draft_layer) integer("nextn_predict_layers", 1);
    integer("context_length", model_.trained_context);
    integer("embedding_length", model_.hidden);
    integer("vocab_size", model_.vocabulary);
    real("attention.layer_norm_rms_epsilon", model_.norm_epsilon);
    write_rope();
    std::vector<int64_t> recurrent;
    for (int index = 0; index < model_.layer_count(true); ++index) {
      const LayerDescription& layer = model_.layer(index);
      std::visit([&](const auto& shape) { write_mixer(shape); }, layer.mixer);
      recurrent.push_back(std::holds_alternative<DeltaShape>(layer.mixer) ? 1 : 0);
      if (layer.experts) {
        write_experts(*layer.experts);
      } else {
        integer("feed_forward_length", layer.feed_forward_width);
      }
    }
    if (!metadata_.contains(prefix_ + "attention.head_count")) fail("GGUF cannot hold a model with no attention layer");
    if (std::find(recurrent.begin(), recurrent.end(), 1) == recurrent.end()) return;
    integer("full_attention_interval", std::find(recurrent.begin(), recurrent.end(), 0) - recurrent.begin() + 1);
    metadata_.set_integers(prefix_ + "attention.recurrent_layers", recurrent, GgufType::kBool);
  }

 private:
  void integer(const char* key, int64_t value) { metadata_.set_integer(prefix_ + key, value); }
  void real(const char* key, double value) { metadata_.set_real(prefix_ + key, value); }

  void write_rope() {
    const RopeDescription& rope = model_.rope;
    real("rope.freq_base", rope.base);
    if (rope.yarn) {
      metadata_.set_string(prefix_ + "rope.scaling.type", "yarn");
      real("rope.scaling.factor", rope.yarn->factor);
      integer("rope.scaling.original_context_length", rope.yarn->original_context);
      real("rope.scaling.yarn_beta_fast", rope.yarn->fast_turns);
      real("rope.scaling.yarn_beta_slow", rope.yarn->slow_turns);
    } else if (rope.linear_factor != 1) {
      metadata_.set_string(prefix_ + "rope.scaling.type", "linear");
      real("rope.scaling.factor", rope.linear_factor);
    }
  }

  void write_mixer(const AttentionShape& shape) {
    integer("attention.head_count", shape.heads);
    integer("attention.head_count_kv", shape.kv_heads);
    integer("attention.key_length", shape.head_size);
    integer("attention.value_length", shape.head_size);
    integer("rope.dimension_count", shape.rotary_size);
    if (model_.rope.yarn && shape.rotary_scale != default_yarn_scale(model_.rope.yarn->factor)) {
      real("rope.scaling.yarn_attn_factor", shape.rotary_scale);
    }
    if (!shape.gated) return;
    // Qwen3.5 deals its frequencies to three image axes in turn. For text it makes no difference.
    const int pairs = shape.rotary_size / 2;
    metadata_.set_integers(prefix_ + "rope.dimension_sections", {(pairs + 2) / 3, (pairs + 1) / 3, pairs / 3, 0});
  }

  void write_mixer(const DeltaShape& shape) {
    integer("ssm.group_count", shape.key_heads);
    integer("ssm.time_step_rank", shape.value_heads);
    integer("ssm.state_size", shape.head_size);
    integer("ssm.inner_size", shape.output_width());
    integer("ssm.conv_kernel", kConvTaps);
  }

  void write_experts(const ExpertShape& shape) {
    integer("expert_count", shape.experts);
    integer("expert_used_count", shape.active);
    integer("expert_feed_forward_length", shape.width);
    if (shape.shared_width > 0) integer("expert_shared_feed_forward_length", shape.shared_width);
    if (!shape.renormalize) metadata_.set_bool(prefix_ + "expert_weights_norm", false);
  }

  GgufMetadata& metadata_;
  const ModelDescription& model_;
  std::string prefix_;
};

struct SamplingKey {
  const char* key;
  std::optional<float> GenerationDefaults::*setting;
};

constexpr const char* kTopKKey = "general.sampling.top_k";
constexpr std::array kSamplingKeys = std::to_array<SamplingKey>({
    {"general.sampling.temp", &GenerationDefaults::temperature},
    {"general.sampling.top_p", &GenerationDefaults::top_p},
    {"general.sampling.min_p", &GenerationDefaults::min_p},
    {"general.sampling.penalty_repeat", &GenerationDefaults::repetition_penalty},
});

}  // namespace

Config config_from_gguf(const GgufMetadata& metadata, int vocabulary, const std::string& source) {
  const Family& family = gguf_family(metadata.get_string("general.architecture"), source);
  const std::string prefix = std::string(family.gguf_architecture) + ".";
  Json config = {{"model_type", family.model_type}, {"vocab_size", vocabulary}};
  for (const KeyPair& key : kIntegerKeys) {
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
  config["rope_parameters"] = rope_settings(metadata, prefix, config);
  const auto recurrent = metadata.integers(prefix + "attention.recurrent_layers");
  for (int64_t layer = 0; layer < std::min<int64_t>(layers, std::ssize(recurrent)); ++layer) {
    config["layer_types"].push_back(recurrent[layer] != 0 ? "linear_attention" : "full_attention");
  }
  return {std::move(config), source};
}

GenerationDefaults generation_from_gguf(const GgufMetadata& metadata) {
  GenerationDefaults defaults;
  for (const auto& [key, setting] : kSamplingKeys) {
    if (const auto value = metadata.find_real(key)) defaults.*setting = static_cast<float>(*value);
  }
  if (const auto top_k = metadata.find_integer(kTopKKey)) {
    defaults.top_k = static_cast<int>(std::clamp<int64_t>(*top_k, 0, INT32_MAX));
  }
  return defaults;
}

GgufMetadata gguf_settings(const Model& model) {
  GgufMetadata metadata;
  metadata.set_string("general.architecture", std::string(model.description.family->gguf_architecture));
  metadata.set_string("general.name", model.name);
  metadata.set_integer("general.quantization_version", 2);
  for (const auto& [key, setting] : kSamplingKeys) {
    if (const auto& value = model.generation.*setting) metadata.set_real(key, *value);
  }
  if (model.generation.top_k) metadata.set_integer(kTopKKey, *model.generation.top_k, GgufType::kI32);
  SettingsWriter(metadata, model.description).write();
  return metadata;
}

}  // namespace lockstep
