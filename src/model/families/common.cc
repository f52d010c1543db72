#include "model/families/common.h"

#include <algorithm>
#include <cmath>

namespace lockstep {
namespace {

Gating describe_gating(const Field& config) {
  const std::string name = config.first_of({"hidden_activation", "hidden_act"}).string_or("silu");
  if (name != "silu" && name != "gelu_pytorch_tanh") config.refuse("the activation \"{}\" is not supported", name);
  return {name == "silu" ? Activation::kSilu : Activation::kGelu};
}

}  // namespace

ModelDescription describe_stack(const Field& config) {
  if (config["mlp_bias"].boolean_or(false)) config.refuse("feed-forward biases are not supported");
  config.ignore({"intermediate_size"});  // where every layer has experts
  const char* context = config.has("model_max_length") && !config.has("max_position_embeddings")
                            ? "model_max_length"
                            : "max_position_embeddings";
  return {.vocabulary = config["vocab_size"].count(kMaxVocabulary),
          .hidden = config["hidden_size"].count(kMaxWidth),
          .layers = config["num_hidden_layers"].count(kMaxLayers),
          .trained_context = config[context].count(kMaxContext),
          .norm_epsilon = static_cast<float>(config["rms_norm_eps"].positive(1e-6)),
          .tied_embeddings = config["tie_word_embeddings"].boolean_or(false)};
}

Attention describe_attention(const Field& config, ModelDescription& model, double rotary_share) {
  AttentionShape shape{.heads = config["num_attention_heads"].count(kMaxHeads)};
  shape.kv_heads = config["num_key_value_heads"].count(kMaxHeads, shape.heads);
  check_shared_heads(config, shape);
  shape.head_size = config["head_dim"].count(kMaxHeadSize, model.hidden / shape.heads);
  shape.score_scale = static_cast<float>(1 / std::sqrt(shape.head_size));
  const RopeDescription rope = describe_rope(config, rotary_share, shape);
  if (rope.yarn) {
    const double stretched = std::min<double>(double{rope.yarn->factor} * rope.yarn->original_context, kMaxContext);
    model.trained_context = std::max(model.trained_context, static_cast<int>(stretched));
  }
  const bool bias = config["attention_bias"].boolean_or(false);
  return {.shape = shape, .rope = rope, .input_bias = bias, .output_bias = bias};
}

Mlp describe_mlp(const Field& config) {
  return {config["intermediate_size"].count(kMaxWidth), describe_gating(config)};
}

Moe describe_moe(const Field& config) {
  const int experts = config.first_of({"num_experts", "num_local_experts", "n_routed_experts"}).count(kMaxExperts);
  return {{.experts = experts,
           .active = config.first_of({"num_experts_per_tok", "num_experts_per_token", "top_k_experts"}).count(experts),
           .width = config.first_of({"moe_intermediate_size", "expert_intermediate_size"}).count(kMaxWidth / 2),
           .gating = describe_gating(config)}};
}

void add_dense_layers(const Field& config, const Attention& attention, ModelDescription& model) {
  const Mlp mlp = describe_mlp(config);
  for (int layer = 0; layer < model.layers; ++layer) model.add_layer(attention, mlp, PlainResidual{});
}

std::vector<std::string> per_layer_texts(const Field& config, std::string_view key, const ModelDescription& model) {
  std::vector<std::string> texts = config[key].strings();
  if (!texts.empty() && std::ssize(texts) != model.layers) {
    config.refuse("{} layer types are listed for {} layers in \"{}\"", texts.size(), model.layers, key);
  }
  return texts;
}

void refuse_sliding_window(const Field& config, const ModelDescription& model, int from_layer) {
  for (const std::string& type : config["layer_types"].strings()) {
    if (type != "full_attention") config.refuse("\"layer_types\" has \"{}\", which this family does not support", type);
  }
  // Qwen2.5 states a window and switches it off. transformers has a default for one that is switched on.
  constexpr int kUsualWindow = 4096;
  const bool is_on = config["use_sliding_window"].boolean_or(config.has("sliding_window"));
  const int window = config["sliding_window"].integer_or(config.is_null("sliding_window") ? 0 : kUsualWindow);
  config.ignore({"max_window_layers"});
  if (is_on && window > 0 && from_layer < model.layers) {
    config.refuse("sliding-window attention (\"sliding_window\", over {} tokens) is not supported in this family",
                  window);
  }
}

void refuse_sliding_layers(const Field& config, const ModelDescription& model) {
  refuse_sliding_window(config, model,
                        config.has("layer_types") ? kMaxLayers : config["max_window_layers"].integer_or(0));
}

void check_shared_heads(const Field& config, const AttentionShape& shape) {
  if (shape.heads % shape.kv_heads != 0) {
    config.refuse("{} attention heads cannot share {} key and value heads", shape.heads, shape.kv_heads);
  }
}

void check_conv_taps(const Field& config, int taps) {
  if (taps != kConvTaps) config.refuse("a convolution of {} taps is not supported, only of {}", taps, kConvTaps);
}

void read_gguf_attention(GgufKeyReader& header) {
  header.pass_integer("attention.head_count_kv", "num_key_value_heads");
  header.pass_integer("attention.key_length", "head_dim");
  const Json& config = header.config;
  const double even_share = config.value("hidden_size", 0.0) / config.value("num_attention_heads", 1.0);
  header.config["rope_parameters"] = header.rope(config.value("head_dim", even_share));
}

void read_gguf_moe(GgufKeyReader& header) {
  header.pass_integer("expert_count", "num_experts");
  header.pass_integer("expert_used_count", "num_experts_per_tok");
  header.pass_integer("expert_feed_forward_length", "moe_intermediate_size");
}

void write_gguf_indexer(const IndexerShape& indexer, GgufKeyWriter& header) {
  header.integer("attention.indexer.head_count", indexer.heads);
  header.integer("attention.indexer.key_length", indexer.head_size);
  header.integer("attention.indexer.top_k", int64_t{indexer.chosen} * indexer.pool_tokens);
}

void write_gguf_attention(const Attention& attention, GgufKeyWriter& header) {
  header.integer("attention.head_count", attention.shape.heads);
  header.integer("attention.head_count_kv", attention.shape.kv_heads);
  header.integer("attention.key_length", attention.shape.head_size);
  header.integer("attention.value_length", attention.shape.head_size);
  header.rope(attention.rope, attention.shape);
}

void write_gguf_layers(const ModelDescription& model, GgufKeyWriter& header, Activation activation) {
  for (const Sublayer& sublayer : model.sublayers) {
    const auto* attention = sublayer.branch.as<Attention>();
    if (attention != nullptr && attention->shape.window == 0) write_gguf_attention(*attention, header);
    const auto* both = sublayer.branch.as<MlpAndMoe>();
    if (const Mlp* mlp = both != nullptr ? &both->mlp : sublayer.branch.as<Mlp>()) {
      if (mlp->gating.activation != activation) GgufKeyWriter::refuse("hidden_act");
      header.integer("feed_forward_length", mlp->width);
    }
    if (const Moe* moe = both != nullptr ? &both->moe : sublayer.branch.as<Moe>()) {
      const ExpertShape& shape = moe->shape;
      if (shape.gating.activation != activation) GgufKeyWriter::refuse("hidden_act");
      header.integer("expert_count", shape.experts);
      header.integer("expert_used_count", shape.active);
      header.integer("expert_feed_forward_length", shape.width);
      if (shape.shared_width > 0) header.integer("expert_shared_feed_forward_length", shape.shared_width);
      if (!shape.renormalize) header.metadata.set_bool(header.name("expert_weights_norm"), false);
    }
  }
}

}  // namespace lockstep
