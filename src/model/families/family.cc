#include "model/families/family.h"

#include <algorithm>
#include <cmath>
#include <string>

#include "model/rope.h"

namespace lockstep {
namespace {

const Family& find_family(std::string_view Family::*spelling, std::string_view wanted, std::string_view source) {
  std::string known;
  for (const Family* family :
       {&kLlama, &kQwen2, &kQwen3, &kQwen3Moe, &kQwen35, &kQwen35Moe, &kGemma4, &kKimiLinear, &kGlm5Next}) {
    if ((family->*spelling).empty()) continue;
    if (family->*spelling == wanted) return *family;
    known += fmt::format("{}{}", known.empty() ? "" : ", ", family->*spelling);
  }
  fail("{}: the architecture \"{}\" is not supported; these are: {}", source, wanted, known);
}

Activation describe_activation(const Config& config) {
  const std::string name = config.text(config.first_of({"hidden_activation", "hidden_act"}), "silu");
  if (name != "silu" && name != "gelu_pytorch_tanh") config.refuse("the activation \"{}\" is not supported", name);
  return name == "silu" ? Activation::kSilu : Activation::kGelu;
}

}  // namespace

const Family& gguf_family(std::string_view architecture, std::string_view source) {
  return find_family(&Family::gguf_architecture, architecture, source);
}

const Family& config_family(const Config& config) {
  std::string type = config.text("model_type");
  if (type.ends_with("_text")) type.erase(type.rfind('_'));
  return find_family(&Family::model_type, type, config.source());
}

ModelDescription describe_model(const Config& config) {
  const Family& family = config_family(config);
  ModelDescription description = family.describe(config);
  description.family = &family;
  return description;
}

ModelDescription describe_stack(const Config& config) {
  if (config.flag("mlp_bias", false)) config.refuse("feed-forward biases are not supported");
  config.ignore({"intermediate_size"});  // where every layer has experts
  const char* context = config.has("model_max_length") && !config.has("max_position_embeddings")
                            ? "model_max_length"
                            : "max_position_embeddings";
  return {.vocabulary = config.count("vocab_size", kMaxVocabulary),
          .hidden = config.count("hidden_size", kMaxWidth),
          .trained_context = config.count(context, kMaxContext),
          .norm_epsilon = static_cast<float>(config.positive("rms_norm_eps", 1e-6)),
          .tied_embeddings = config.flag("tie_word_embeddings", false),
          .gating = {describe_activation(config)},
          .layers = std::vector<LayerDescription>(config.count("num_hidden_layers", kMaxLayers))};
}

ModelDescription describe_attention_stack(const Config& config, double rotary_share) {
  ModelDescription description = describe_stack(config);
  AttentionShape shape{.heads = config.count("num_attention_heads", kMaxHeads)};
  shape.kv_heads = config.count("num_key_value_heads", kMaxHeads, shape.heads);
  check_shared_heads(config, shape);
  shape.head_size = config.count("head_dim", kMaxHeadSize, description.hidden / shape.heads);
  shape.score_scale = static_cast<float>(1 / std::sqrt(shape.head_size));
  description.rope = describe_rope(config, rotary_share, shape);
  if (const auto& yarn = description.rope.yarn) {
    const double stretched = std::min<double>(double{yarn->factor} * yarn->original_context, kMaxContext);
    description.trained_context = std::max(description.trained_context, static_cast<int>(stretched));
  }
  const bool bias = config.flag("attention_bias", false);
  std::ranges::fill(description.layers, LayerDescription{.mixer = shape, .input_bias = bias, .output_bias = bias});
  return description;
}

std::vector<std::string> per_layer_texts(const Config& config, std::string_view key,
                                         const ModelDescription& description) {
  std::vector<std::string> texts = config.texts(key);
  if (!texts.empty() && texts.size() != description.layers.size()) {
    config.refuse("{} layer types are listed for {} layers in \"{}\"", texts.size(), description.layers.size(), key);
  }
  return texts;
}

void add_plain_feed_forwards(const Config& config, ModelDescription& description) {
  for (LayerDescription& layer : description.layers) {
    if (!layer.experts) layer.feed_forward_width = config.count("intermediate_size", kMaxWidth);
  }
}

ExpertShape describe_experts(const Config& config) {
  const int experts =
      config.count(config.first_of({"num_experts", "num_local_experts", "n_routed_experts"}), kMaxExperts);
  return {.experts = experts,
          .active =
              config.count(config.first_of({"num_experts_per_tok", "num_experts_per_token", "top_k_experts"}), experts),
          .width = config.count(config.first_of({"moe_intermediate_size", "expert_intermediate_size"}), kMaxWidth / 2),
          .gating = {describe_activation(config)}};
}

void refuse_sliding_window(const Config& config, const ModelDescription& description, int from_layer) {
  for (const std::string& type : config.texts("layer_types")) {
    if (type != "full_attention") config.refuse("\"layer_types\" has \"{}\", which this family does not support", type);
  }
  // Qwen2.5 states a window and switches it off. transformers has a default for one that is switched on.
  constexpr int kUsualWindow = 4096;
  const bool is_on = config.flag("use_sliding_window", config.has("sliding_window"));
  const int window = config.integer("sliding_window", config.is_null("sliding_window") ? 0 : kUsualWindow);
  config.ignore({"max_window_layers"});
  if (is_on && window > 0 && from_layer < description.draft_index()) {
    config.refuse("sliding-window attention (\"sliding_window\", over {} tokens) is not supported in this family",
                  window);
  }
}

void refuse_sliding_layers(const Config& config, const ModelDescription& description) {
  const int from_layer = config.has("layer_types") ? kMaxLayers : config.integer("max_window_layers", 0);
  refuse_sliding_window(config, description, from_layer);
}

void check_shared_heads(const Config& config, const AttentionShape& shape) {
  if (shape.heads % shape.kv_heads != 0) {
    config.refuse("{} attention heads cannot share {} key and value heads", shape.heads, shape.kv_heads);
  }
}

void check_conv_taps(const Config& config, int taps) {
  if (taps != kConvTaps) config.refuse("a convolution of {} taps is not supported, only of {}", taps, kConvTaps);
}

}  // namespace lockstep
