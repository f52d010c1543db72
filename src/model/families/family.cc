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

Activation describe_activation(const Field& config) {
  const std::string name = config.first_of({"hidden_activation", "hidden_act"}).string_or("silu");
  if (name != "silu" && name != "gelu_pytorch_tanh") config.refuse("the activation \"{}\" is not supported", name);
  return name == "silu" ? Activation::kSilu : Activation::kGelu;
}

}  // namespace

const Family& gguf_family(std::string_view architecture, std::string_view source) {
  return find_family(&Family::gguf_architecture, architecture, source);
}

const Family& config_family(const Field& config) {
  std::string type = config["model_type"].string();
  if (type.ends_with("_text")) type.erase(type.rfind('_'));
  return find_family(&Family::model_type, type, config.source());
}

ModelDescription describe_model(const Field& config) {
  const Family& family = config_family(config);
  ModelDescription description = family.describe(config);
  description.family = &family;
  return description;
}

ModelDescription describe_stack(const Field& config) {
  if (config["mlp_bias"].boolean_or(false)) config.refuse("feed-forward biases are not supported");
  config.ignore({"intermediate_size"});  // where every layer has experts
  const char* context = config.has("model_max_length") && !config.has("max_position_embeddings")
                            ? "model_max_length"
                            : "max_position_embeddings";
  return {.vocabulary = config["vocab_size"].count(kMaxVocabulary),
          .hidden = config["hidden_size"].count(kMaxWidth),
          .trained_context = config[context].count(kMaxContext),
          .norm_epsilon = static_cast<float>(config["rms_norm_eps"].positive(1e-6)),
          .tied_embeddings = config["tie_word_embeddings"].boolean_or(false),
          .gating = {describe_activation(config)},
          .layers = std::vector<LayerDescription>(config["num_hidden_layers"].count(kMaxLayers))};
}

ModelDescription describe_attention_stack(const Field& config, double rotary_share) {
  ModelDescription description = describe_stack(config);
  AttentionShape shape{.heads = config["num_attention_heads"].count(kMaxHeads)};
  shape.kv_heads = config["num_key_value_heads"].count(kMaxHeads, shape.heads);
  check_shared_heads(config, shape);
  shape.head_size = config["head_dim"].count(kMaxHeadSize, description.hidden / shape.heads);
  shape.score_scale = static_cast<float>(1 / std::sqrt(shape.head_size));
  description.rope = describe_rope(config, rotary_share, shape);
  if (const auto& yarn = description.rope.yarn) {
    const double stretched = std::min<double>(double{yarn->factor} * yarn->original_context, kMaxContext);
    description.trained_context = std::max(description.trained_context, static_cast<int>(stretched));
  }
  const bool bias = config["attention_bias"].boolean_or(false);
  std::ranges::fill(description.layers, LayerDescription{.mixer = shape, .input_bias = bias, .output_bias = bias});
  return description;
}

std::vector<std::string> per_layer_texts(const Field& config, std::string_view key,
                                         const ModelDescription& description) {
  std::vector<std::string> texts = config[key].strings();
  if (!texts.empty() && texts.size() != description.layers.size()) {
    config.refuse("{} layer types are listed for {} layers in \"{}\"", texts.size(), description.layers.size(), key);
  }
  return texts;
}

void add_plain_feed_forwards(const Field& config, ModelDescription& description) {
  for (LayerDescription& layer : description.layers) {
    if (!layer.experts) layer.feed_forward_width = config["intermediate_size"].count(kMaxWidth);
  }
}

ExpertShape describe_experts(const Field& config) {
  const int experts = config.first_of({"num_experts", "num_local_experts", "n_routed_experts"}).count(kMaxExperts);
  return {.experts = experts,
          .active = config.first_of({"num_experts_per_tok", "num_experts_per_token", "top_k_experts"}).count(experts),
          .width = config.first_of({"moe_intermediate_size", "expert_intermediate_size"}).count(kMaxWidth / 2),
          .gating = {describe_activation(config)}};
}

void refuse_sliding_window(const Field& config, const ModelDescription& description, int from_layer) {
  for (const std::string& type : config["layer_types"].strings()) {
    if (type != "full_attention") config.refuse("\"layer_types\" has \"{}\", which this family does not support", type);
  }
  // Qwen2.5 states a window and switches it off. transformers has a default for one that is switched on.
  constexpr int kUsualWindow = 4096;
  const bool is_on = config["use_sliding_window"].boolean_or(config.has("sliding_window"));
  const int window = config["sliding_window"].integer_or(config.is_null("sliding_window") ? 0 : kUsualWindow);
  config.ignore({"max_window_layers"});
  if (is_on && window > 0 && from_layer < description.draft_index()) {
    config.refuse("sliding-window attention (\"sliding_window\", over {} tokens) is not supported in this family",
                  window);
  }
}

void refuse_sliding_layers(const Field& config, const ModelDescription& description) {
  const int from_layer = config.has("layer_types") ? kMaxLayers : config["max_window_layers"].integer_or(0);
  refuse_sliding_window(config, description, from_layer);
}

void check_shared_heads(const Field& config, const AttentionShape& shape) {
  if (shape.heads % shape.kv_heads != 0) {
    config.refuse("{} attention heads cannot share {} key and value heads", shape.heads, shape.kv_heads);
  }
}

void check_conv_taps(const Field& config, int taps) {
  if (taps != kConvTaps) config.refuse("a convolution of {} taps is not supported, only of {}", taps, kConvTaps);
}

}  // namespace lockstep
