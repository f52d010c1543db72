#include "model/families/family.h"

#include <algorithm>
#include <cmath>
#include <string>

#include "model/rope.h"

namespace lockstep {
namespace {

const Family& find_family(std::string_view Family::*spelling, std::string_view wanted, std::string_view source) {
  std::string known;
  for (const Family* family : {&kLlama, &kQwen2, &kQwen3, &kQwen3Moe, &kQwen35, &kQwen35Moe}) {
    if (family->*spelling == wanted) return *family;
    known += fmt::format("{}{}", known.empty() ? "" : ", ", family->*spelling);
  }
  fail("{}: the architecture \"{}\" is not supported; these are: {}", source, wanted, known);
}

void refuse_unsupported_parts(const Config& config) {
  const std::string activation = config.text("hidden_act", "silu");
  if (activation != "silu") config.refuse("the activation \"{}\" is not supported", activation);
  if (config.flag("mlp_bias", false)) config.refuse("feed-forward biases are not supported");
  // Qwen2.5 states a window and switches it off.
  const int window = config.integer("sliding_window", 0);
  if (window > 0 && config.flag("use_sliding_window", true) &&
      config.integer("max_window_layers", 0) < config.integer("num_hidden_layers", 0)) {
    config.refuse("sliding-window attention (over {} tokens) is not supported", window);
  }
}

}  // namespace

const Family& gguf_family(std::string_view architecture, std::string_view source) {
  return find_family(&Family::gguf_architecture, architecture, source);
}

ModelDescription describe_model(const Config& config) {
  std::string type = config.text("model_type");
  if (type.ends_with("_text")) type.erase(type.rfind('_'));
  const Family& family = find_family(&Family::model_type, type, config.source());
  refuse_unsupported_parts(config);
  ModelDescription description = family.describe(config);
  description.family = &family;
  return description;
}

ModelDescription describe_attention_stack(const Config& config, double rotary_share) {
  ModelDescription description{.vocabulary = config.count("vocab_size", kMaxVocabulary),
                               .hidden = config.count("hidden_size", kMaxWidth),
                               .trained_context = config.count("max_position_embeddings", kMaxContext),
                               .norm_epsilon = static_cast<float>(config.positive("rms_norm_eps", 1e-6)),
                               .tied_embeddings = config.flag("tie_word_embeddings", false)};
  AttentionShape shape{.heads = config.count("num_attention_heads", kMaxHeads)};
  shape.kv_heads = config.count("num_key_value_heads", kMaxHeads, shape.heads);
  if (shape.heads % shape.kv_heads != 0) {
    config.refuse("{} attention heads cannot share {} key and value heads", shape.heads, shape.kv_heads);
  }
  shape.head_size = config.count("head_dim", kMaxHeadSize, description.hidden / shape.heads);
  shape.score_scale = static_cast<float>(1 / std::sqrt(shape.head_size));
  description.rope = describe_rope(config, rotary_share, shape);
  if (const auto& yarn = description.rope.yarn) {
    const double stretched = std::min<double>(double{yarn->factor} * yarn->original_context, kMaxContext);
    description.trained_context = std::max(description.trained_context, static_cast<int>(stretched));
  }
  const bool bias = config.flag("attention_bias", false);
  description.layers.assign(config.count("num_hidden_layers", kMaxLayers),
                            {.mixer = shape, .input_bias = bias, .output_bias = bias});
  return description;
}

void add_plain_feed_forwards(const Config& config, ModelDescription& description) {
  for (LayerDescription& layer : description.layers) {
    if (!layer.experts) layer.feed_forward_width = config.count("intermediate_size", kMaxWidth);
  }
}

ExpertShape describe_experts(const Config& config) {
  const int experts = config.count(config.has("num_local_experts") ? "num_local_experts" : "num_experts", kMaxExperts);
  return {.experts = experts,
          .active = config.count("num_experts_per_tok", experts),
          .width = config.count("moe_intermediate_size", kMaxWidth / 2)};
}

}  // namespace lockstep
