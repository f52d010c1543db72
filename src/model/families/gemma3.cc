#include <array>
#include <cmath>
#include <string>

#include "model/families/gemma.h"

namespace lockstep {
namespace {

constexpr std::array kNames = {kGemmaMlpNorm};
constexpr double kGlobalBase = 1e6;
constexpr double kWindowBase = 1e4;

void save_norms_less_one(TensorSpec& spec) {
  if (spec.use == Use::kNorm) spec.saved_as = SavedAs::kLessOne;
}

// Released configs keep the two bases at the top, and their `rope_scaling` is for the global layers.
RopeDescription describe_layer_rope(const Field& config, bool is_global, AttentionShape& shape) {
  const char* type = is_global ? "full_attention" : "sliding_attention";
  Json merged = {{"rope_theta", is_global ? config["rope_theta"].positive(kGlobalBase)
                                          : config["rope_local_base_freq"].positive(kWindowBase)}};
  for (const Field& part : {config["rope_parameters"][type], is_global ? config["rope_scaling"] : Field()}) {
    if (!part) continue;
    merged.update(part.object());
    part.ignore({"*"});
  }
  const Field settings(std::move(merged), config.source());
  RopeDescription rope = describe_rope(config, settings, 1, shape);
  settings.refuse_unknown_keys();
  return rope;
}

Attention describe_mixer(const Field& config, bool is_global) {
  const int window = config["sliding_window"].count(kMaxContext, 4096);
  AttentionShape shape{.heads = config["num_attention_heads"].count(kMaxHeads, 8),
                       .kv_heads = config["num_key_value_heads"].count(kMaxHeads, 4),
                       .head_size = config["head_dim"].count(kMaxHeadSize, 256),
                       .score_scale = static_cast<float>(1 / std::sqrt(config["query_pre_attn_scalar"].positive(256))),
                       .window = is_global ? 0 : window};
  check_shared_heads(config, shape);
  const RopeDescription rope = describe_layer_rope(config, is_global, shape);
  return {.shape = shape, .rope = rope, .query_key_norms = true};
}

// The multimodal releases leave out whatever equals transformers' default.
ModelDescription describe(const Field& config) {
  config["attention_bias"].expect("false");
  config.first_of({"hidden_activation", "hidden_act"}).expect(R"("gelu_pytorch_tanh")");
  ModelDescription model{.vocabulary = config["vocab_size"].count(kMaxVocabulary, 262208),
                         .hidden = config["hidden_size"].count(kMaxWidth, 2304),
                         .layers = config["num_hidden_layers"].count(kMaxLayers, 26),
                         .trained_context = config["max_position_embeddings"].count(kMaxContext, 131072),
                         .norm_epsilon = static_cast<float>(config["rms_norm_eps"].positive(1e-6)),
                         .tied_embeddings = config["tie_word_embeddings"].boolean_or(true),
                         .logit_cap = static_cast<float>(config["final_logit_softcapping"].real(0))};
  model.embedding_scale = gemma_embedding_scale(config, model.hidden);
  const Mlp mlp{config["intermediate_size"].count(kMaxWidth, 9216), {Activation::kGelu}};
  const Attention global = describe_mixer(config, true);
  const Attention windowed = describe_mixer(config, false);
  const int interval = config["sliding_window_pattern"].count(kMaxLayers, kGemmaGlobalInterval);
  const std::vector<std::string> types = per_layer_texts(config, "layer_types", model);
  for (int layer = 0; layer < model.layers; ++layer) {
    const bool is_global = types.empty() ? (layer + 1) % interval == 0 : is_gemma_global(config, types[layer]);
    model.add_layer(is_global ? global : windowed, mlp, NormedResidual{.scales_layer = false});
  }
  return model;
}

// GGUF does not hold `query_pre_attn_scalar`. As in llama.cpp, the 27B is known by its number of layers.
double implied_query_scalar(double layers, double hidden, double heads, double head_size) {
  constexpr int kLayersOf27B = 62;
  return layers == kLayersOf27B ? std::floor(hidden / heads) : head_size;
}

void read(GgufKeyReader& header) {
  Json& config = header.config;
  header.pass_integer("attention.head_count_kv", "num_key_value_heads");
  header.pass_integer("attention.key_length", "head_dim", true);
  header.pass_integer("attention.sliding_window", "sliding_window");
  config["query_pre_attn_scalar"] = implied_query_scalar(config["num_hidden_layers"], config["hidden_size"],
                                                         config["num_attention_heads"], config["head_dim"]);
  config["rope_scaling"] = header.rope(config["head_dim"]);
  config["rope_local_base_freq"] = header.real("rope.freq_base_swa").value_or(kWindowBase);
  config["final_logit_softcapping"] = header.real("final_logit_softcapping").value_or(0);
  // The pattern is an interval, or says of each layer whether it has a window.
  const auto pattern = header.metadata.integers(header.use("attention.sliding_window_pattern"));
  if (config.value("sliding_window", int64_t{0}) == 0) {
    config.erase("sliding_window");
    config["sliding_window_pattern"] = 1;
  } else if (pattern.size() == 1) {
    config["sliding_window_pattern"] = pattern.front();
  } else {
    for (const int64_t has_window : pattern) {
      config["layer_types"].push_back(has_window != 0 ? "sliding_attention" : "full_attention");
    }
  }
}

void write(const ModelDescription& model, GgufKeyWriter& header) {
  write_gguf_layers(model, header, Activation::kGelu);
  std::vector<int64_t> has_window;
  for (const Attention* attention : model.branches<Attention>(Place::kMixer)) {
    const AttentionShape& shape = attention->shape;
    const RopeDescription& rope = attention->rope;
    const double scalar = implied_query_scalar(model.layers, model.hidden, shape.heads, shape.head_size);
    if (shape.score_scale != static_cast<float>(1 / std::sqrt(scalar))) GgufKeyWriter::refuse("query_pre_attn_scalar");
    if (!rope.divisors.empty() || shape.rotary_size != shape.head_size) GgufKeyWriter::refuse("rope_parameters");
    has_window.push_back(shape.window > 0 ? 1 : 0);
    if (shape.window == 0) continue;
    if (rope.yarn || rope.linear_factor != 1) GgufKeyWriter::refuse("rope_parameters.sliding_attention");
    header.integer("attention.sliding_window", shape.window);
    header.real("rope.freq_base_swa", rope.base);
  }
  header.integers("attention.sliding_window_pattern", has_window, GgufType::kBool);
  if (model.logit_cap > 0) header.real("final_logit_softcapping", model.logit_cap);
}

const RegisterFamily kGemma3({.name = "Gemma 3",
                              .model_type = "gemma3",
                              .transformers_class = "Gemma3ForCausalLM",
                              .describe = describe,
                              .gguf_architecture = "gemma3",
                              .read_gguf = read,
                              .write_gguf = write,
                              .names = kNames,
                              .adjust = save_norms_less_one});

}  // namespace
}  // namespace lockstep
