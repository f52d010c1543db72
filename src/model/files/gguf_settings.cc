#include "model/files/gguf_settings.h"

#include <algorithm>

#include "model/families/family.h"
#include "model/rope.h"

namespace lockstep {
namespace {

// Writes keys under the model's architecture.
class SettingsWriter {
 public:
  SettingsWriter(GgufMetadata& metadata, const ModelDescription& model)
      : metadata_(metadata), model_(model), prefix_(std::string(model.family->gguf_architecture) + ".") {}

  void write() {
    // An architecture's name implies its activation.
    if ((model_.gating.activation == Activation::kGelu) != (model_.family == &kGemma4)) refuse("hidden_act");
    integer("block_count", model_.layer_count(true));
    if (model_.draft_layer) integer("nextn_predict_layers", 1);
    integer("context_length", model_.trained_context);
    integer("embedding_length", model_.hidden);
    integer("vocab_size", model_.vocabulary);
    real("attention.layer_norm_rms_epsilon", model_.norm_epsilon);
    write_rope();
    if (model_.logit_cap > 0) real("final_logit_softcapping", model_.logit_cap);
    for (int index = 0; index < model_.layer_count(true); ++index) {
      const LayerDescription& layer = model_.layer(index);
      std::visit([&](const auto& shape) { write_mixer(shape); }, layer.mixer);
      if (layer.query_rank > 0) integer("attention.q_lora_rank", layer.query_rank);
      if (layer.experts) write_experts(*layer.experts);
      if (layer.feed_forward_width > 0) integer("feed_forward_length", layer.feed_forward_width);
    }
    if (!metadata_.contains(prefix_ + "attention.head_count_kv"))
      fail("GGUF cannot hold a model with no attention layer over all tokens");
    write_layer_pattern();
  }

 private:
  [[noreturn]] void refuse(const char* setting) const {
    fail("GGUF cannot hold this model's \"{}\", so the file would give other results", setting);
  }
  void integer(const char* key, int64_t value) { metadata_.set_integer(prefix_ + key, value); }
  void real(const char* key, double value) { metadata_.set_real(prefix_ + key, value); }

  // Each architecture has its own way to tell its kinds of layer apart.
  void write_layer_pattern() {
    std::vector<int64_t> recurrent;
    std::vector<int64_t> has_window;
    std::vector<int64_t> kv_heads;
    for (int index = 0; index < model_.layer_count(true); ++index) {
      const auto& mixer = model_.layer(index).mixer;
      const auto* attention = std::get_if<AttentionShape>(&mixer);
      recurrent.push_back(std::holds_alternative<DeltaShape>(mixer) ? 1 : 0);
      has_window.push_back(attention != nullptr && attention->window > 0 ? 1 : 0);
      kv_heads.push_back(attention != nullptr ? attention->kv_heads : 1 - recurrent.back());
    }
    if (model_.family->has_windows) {
      metadata_.set_integers(prefix_ + "attention.sliding_window_pattern", has_window, GgufType::kBool);
      metadata_.set_integers(prefix_ + "attention.head_count_kv", kv_heads);
      integer("embedding_length_per_layer_input", 0);
    } else if (metadata_.contains(prefix_ + "attention.kv_lora_rank")) {
      metadata_.set_integers(prefix_ + "attention.head_count_kv", kv_heads);
      const auto has_experts = [](const LayerDescription& layer) { return layer.experts.has_value(); };
      integer("leading_dense_block_count", std::ranges::find_if(model_.layers, has_experts) - model_.layers.begin());
    } else if (std::ranges::count(recurrent, 1) > 0) {
      integer("full_attention_interval", std::ranges::find(recurrent, 0) - recurrent.begin() + 1);
      metadata_.set_integers(prefix_ + "attention.recurrent_layers", recurrent, GgufType::kBool);
    }
  }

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
    if (shape.window > 0) {
      const RopeDescription& rope = model_.window_rope;
      if (rope.yarn || rope.linear_factor != 1 || !rope.divisors.empty()) refuse("rope_parameters.sliding_attention");
      integer("attention.sliding_window", shape.window);
      integer("attention.key_length_swa", shape.head_size);
      integer("attention.value_length_swa", shape.head_size);
      integer("rope.dimension_count_swa", shape.rotary_size);
      return real("rope.freq_base_swa", model_.window_rope.base);
    }
    integer("attention.head_count_kv", shape.kv_heads);
    integer("attention.key_length", shape.head_size);
    integer("attention.value_length", shape.head_size);
    integer("rope.dimension_count", shape.rotary_size);
    if (model_.rope.yarn && shape.rotary_scale != default_yarn_scale(model_.rope.yarn->factor)) {
      // We read the first. llama.cpp reads only the second, which multiplies YaRN's own scale.
      real("rope.scaling.yarn_attn_factor", shape.rotary_scale);
      real("rope.scaling.attn_factor", shape.rotary_scale / default_yarn_scale(model_.rope.yarn->factor));
    }
    if (!shape.gated) return;
    // Qwen3.5 deals its frequencies to three image axes in turn. For text it makes no difference.
    const int pairs = shape.rotary_size / 2;
    metadata_.set_integers(prefix_ + "rope.dimension_sections", {(pairs + 2) / 3, (pairs + 1) / 3, pairs / 3, 0});
  }

  void write_mixer(const LatentShape& shape) {
    integer("attention.head_count", shape.heads);
    integer("attention.head_count_kv", 1);
    integer("attention.kv_lora_rank", shape.latent_size);
    integer("attention.key_length", shape.latent_size + shape.shared_size);
    integer("attention.value_length", shape.latent_size);
    integer("attention.key_length_mla", shape.key_size + shape.shared_size);
    integer("attention.value_length_mla", shape.value_size);
    integer("rope.dimension_count", shape.shared_size);
  }

  void write_mixer(const DeltaShape& shape) {
    if (shape.decay_floor != 0) refuse("gate_lower_bound");
    integer("ssm.conv_kernel", kConvTaps);
    if (shape.has_channel_decay()) return integer("kda.head_dim", shape.head_size);
    integer("ssm.group_count", shape.key_heads);
    integer("ssm.time_step_rank", shape.value_heads);
    integer("ssm.state_size", shape.head_size);
    integer("ssm.inner_size", shape.output_width());
  }

  void write_experts(const ExpertShape& shape) {
    integer("expert_count", shape.experts);
    integer("expert_used_count", shape.active);
    integer("expert_feed_forward_length", shape.width);
    if (shape.shared_width > 0) integer("expert_shared_feed_forward_length", shape.shared_width);
    if (!shape.renormalize) metadata_.set_bool(prefix_ + "expert_weights_norm", false);
    if (shape.scoring != Scoring::kSigmoid) return;
    integer("expert_gating_func", kGgufSigmoid);
    integer("expert_shared_count", shape.shared_width / shape.width);
    real("expert_weights_scale", shape.routed_scale);
  }

  GgufMetadata& metadata_;
  const ModelDescription& model_;
  std::string prefix_;
};

}  // namespace

GgufMetadata gguf_settings(const Model& model) {
  const Family& family = *model.description.family;
  if (family.gguf_architecture.empty()) fail<UsageError>("{} models cannot be stored as GGUF", family.name);
  GgufMetadata metadata;
  metadata.set_string("general.architecture", std::string(family.gguf_architecture));
  metadata.set_string("general.name", model.name);
  metadata.set_integer("general.quantization_version", 2);
  SettingsWriter(metadata, model.description).write();
  return metadata;
}

}  // namespace lockstep
