#include <algorithm>
#include <array>
#include <map>
#include <string>

#include "model/families/gemma.h"
#include "model/sublayers/layer_embeddings.h"

namespace lockstep {
namespace {

constexpr std::array kNames = std::to_array<TensorName>({
    kGemmaMlpNorm,
    {"ffn_gate_inp.weight", "router.proj.weight"},
    {"ffn_gate_exps.weight", "experts.{}.gate_proj.weight"},
    {"ffn_up_exps.weight", "experts.{}.up_proj.weight"},
    {"ffn_down_exps.weight", "experts.{}.down_proj.weight"},
});

void scale_experts(TensorSpec& spec) {
  if (spec.experts > 0 && spec.use == Use::kDown) spec.expert_scales = "router.per_expert_scale";
}

void refuse_unsupported_parts(const Field& config) {
  if (config["use_bidirectional_attention"].string_or("") == "all") {
    config.refuse("\"use_bidirectional_attention\" is \"all\", but attention must be causal");
  }
  if (config["attention_bias"].boolean_or(false))
    config.refuse("attention biases are not supported in a Gemma 4 model");
  config.first_of({"hidden_activation", "hidden_act"}).expect(R"("gelu_pytorch_tanh")");
}

// transformers saves a global layer's own sizes under its number, with or without leading zeros.
Field own_settings(const Field& config, int layer) {
  const Field all = config["per_layer_config"];
  return all[all.has(std::to_string(layer)) ? std::to_string(layer) : fmt::format("{:02}", layer)];
}

// These concern parts that the model may lack; where it has them, they are read.
void ignore_settings_of_absent_parts(const Field& config, int layers) {
  config.ignore({"vocab_size_per_layer_input", "attention_k_eq_v", "global_head_dim", "head_dim",
                 "num_global_key_value_heads", "sliding_window", "num_experts", "top_k_experts",
                 "moe_intermediate_size", "expert_intermediate_size", "num_experts_per_tok"});
  config["rope_parameters"].ignore({"full_attention", "sliding_attention"});
  for (int layer = layers; layer < kMaxLayers && config.has("per_layer_config"); ++layer) {
    own_settings(config, layer).ignore({"*"});  // of a twin with fewer layers
  }
}

Attention describe_mixer(const Field& config, int index, const std::string& type) {
  const bool is_global = is_gemma_global(config, type);
  const bool values_from_keys = is_global && config["attention_k_eq_v"].boolean_or(false);
  AttentionShape shape{.heads = config["num_attention_heads"].count(kMaxHeads),
                       .kv_heads = config["num_key_value_heads"].count(kMaxHeads),
                       .head_size = config["head_dim"].count(kMaxHeadSize),
                       .window = is_global ? 0 : config["sliding_window"].count(kMaxContext)};
  // As in transformers, the usual size holds only where no layer has settings of its own.
  const int usual_global_size = config.has("per_layer_config") ? shape.head_size : 512;
  if (is_global) shape.head_size = config["global_head_dim"].count(kMaxHeadSize, usual_global_size);
  if (values_from_keys) shape.kv_heads = config["num_global_key_value_heads"].count(kMaxHeads, shape.kv_heads);
  const Field own = own_settings(config, index);
  shape.kv_heads = own["num_key_value_heads"].count(kMaxHeads, shape.kv_heads);
  shape.head_size = own["head_dim"].count(kMaxHeadSize, shape.head_size);
  check_shared_heads(config, shape);
  if (!config["rope_parameters"].has(type)) config.refuse("\"rope_parameters\" has no \"{}\"", type);
  const RopeDescription rope = describe_rope(config, config["rope_parameters"][type], 1, shape);
  return {
      .shape = shape, .rope = rope, .query_key_norms = true, .value_norm = true, .values_from_keys = values_from_keys};
}

Attention sharing_with(const Field& config, Attention own, int source, const ModelDescription& model) {
  const AttentionShape& shape = model.branches<Attention>(Place::kMixer)[source]->shape;
  if (own.shape.kv_heads != shape.kv_heads || own.shape.head_size != shape.head_size) {
    config.refuse("a layer cannot share the keys of layer {}, whose heads differ", source);
  }
  own.keys_from = source;
  return own;
}

AnyBranch describe_feed_forward(const Field& config, bool shares_keys) {
  const bool is_wide = config["use_double_wide_mlp"].boolean_or(false) && shares_keys;
  const Mlp dense{describe_mlp(config).width * (is_wide ? 2 : 1), {Activation::kGelu}};
  if (!config["enable_moe_block"].boolean_or(false)) return dense;
  Moe moe = describe_moe(config);
  moe.shape.gating = dense.gating;
  return MlpAndMoe{dense, moe};
}

AnyResidual describe_residual(const Field& config, const ModelDescription& model) {
  const int width = config["hidden_size_per_layer_input"].count_or_zero(kMaxWidth / model.layers);
  if (width == 0) return NormedResidual{};
  if (config["vocab_size_per_layer_input"].integer_or(model.vocabulary) != model.vocabulary) {
    config.refuse("\"vocab_size_per_layer_input\" differs from \"vocab_size\"");
  }
  return LayerEmbeddings{width, gemma_embedding_scale(config, width)};
}

ModelDescription describe(const Field& config) {
  refuse_unsupported_parts(config);
  ModelDescription model = describe_stack(config);
  model.tied_embeddings = config["tie_word_embeddings"].boolean_or(true);
  model.logit_cap = static_cast<float>(config["final_logit_softcapping"].real(0));
  model.embedding_scale = gemma_embedding_scale(config, model.hidden);

  const AnyResidual residual = describe_residual(config, model);
  const int first_sharing = model.layers - config["num_kv_shared_layers"].count_or_zero(model.layers);
  std::map<std::string, int> sources;  // the last layer of each type that has keys of its own
  const std::vector<std::string> types = per_layer_texts(config, "layer_types", model);
  for (int layer = 0; layer < model.layers; ++layer) {
    const bool is_usually_global = (layer + 1) % kGemmaGlobalInterval == 0 || layer + 1 == model.layers;
    const std::string type = !types.empty() ? types[layer] : is_usually_global ? "full_attention" : "sliding_attention";
    Attention mixer = describe_mixer(config, layer, type);
    if (layer < first_sharing) {
      sources[type] = layer;
    } else if (sources.contains(type)) {
      mixer = sharing_with(config, mixer, sources[type], model);
    } else {
      config.refuse("layer {} shares keys, but no earlier layer of the type \"{}\" has any", layer, type);
    }
    model.add_layer(mixer, describe_feed_forward(config, layer >= first_sharing), residual);
  }
  ignore_settings_of_absent_parts(config, model.layers);
  return model;
}

void cut_sharing_layers(const Field& whole, int layers, Json& cut) {
  const int dropped = whole["num_hidden_layers"].integer_or(0) - layers;
  cut["num_kv_shared_layers"] = std::max(whole["num_kv_shared_layers"].count_or(0) - dropped, 0);
}

// The layers that share keys may be twice as wide. The tensors' shapes check the rest of the list.
void read_mlp_widths(GgufKeyReader& header) {
  const auto widths = header.metadata.integers(header.use("feed_forward_length"));
  if (widths.empty()) return;
  header.config["intermediate_size"] = widths.front();
  header.config["use_double_wide_mlp"] = widths.back() != widths.front();
}

// The plain keys describe the global layers, and those that end in "_swa" the ones with a window.
void read(GgufKeyReader& header) {
  const GgufMetadata& metadata = header.metadata;
  Json& config = header.config;
  const auto has_window = metadata.integers(header.use("attention.sliding_window_pattern"));
  const auto kv_heads = metadata.integers(header.use("attention.head_count_kv"));
  if (!kv_heads.empty()) config["num_key_value_heads"] = kv_heads.back();
  for (size_t layer = 0; layer < has_window.size(); ++layer) {
    config["layer_types"].push_back(has_window[layer] != 0 ? "sliding_attention" : "full_attention");
    if (layer < kv_heads.size())
      config["per_layer_config"][std::to_string(layer)]["num_key_value_heads"] = kv_heads[layer];
  }
  config["attention_k_eq_v"] = true;  // until a layer's tensors say otherwise
  const double global_size = metadata.get_real(header.use("attention.key_length"));
  const double window_size = metadata.get_real(header.use("attention.key_length_swa"));
  config["global_head_dim"] = global_size;
  config["head_dim"] = window_size;
  config["rope_parameters"] = {
      {"full_attention", header.rope(global_size)},
      {"sliding_attention",
       {{"rope_theta", header.real("rope.freq_base_swa").value_or(1e4)},
        {"partial_rotary_factor", header.real("rope.dimension_count_swa").value_or(window_size) / window_size}}}};
  config["final_logit_softcapping"] = header.real("final_logit_softcapping").value_or(0);
  header.pass_integer("attention.sliding_window", "sliding_window");
  header.pass_integer("attention.shared_kv_layers", "num_kv_shared_layers");
  header.pass_integer("embedding_length_per_layer_input", "hidden_size_per_layer_input");
  read_mlp_widths(header);
  read_gguf_moe(header);
  config["enable_moe_block"] = config.value("num_experts", int64_t{0}) > 0;
}

void write(const ModelDescription& model, GgufKeyWriter& header) {
  write_gguf_layers(model, header, Activation::kGelu);
  std::vector<int64_t> has_window;
  std::vector<int64_t> kv_heads;
  int sharing = 0;
  for (const Attention* attention : model.branches<Attention>(Place::kMixer)) {
    const AttentionShape& shape = attention->shape;
    const RopeDescription& rope = attention->rope;
    has_window.push_back(shape.window > 0 ? 1 : 0);
    kv_heads.push_back(shape.kv_heads);
    sharing += attention->keys_from != kNoLayer ? 1 : 0;
    if (shape.window == 0) continue;
    if (rope.yarn || rope.linear_factor != 1 || !rope.divisors.empty()) {
      GgufKeyWriter::refuse("rope_parameters.sliding_attention");
    }
    header.integer("attention.sliding_window", shape.window);
    header.integer("attention.key_length_swa", shape.head_size);
    header.integer("attention.value_length_swa", shape.head_size);
    header.integer("rope.dimension_count_swa", shape.rotary_size);
    header.real("rope.freq_base_swa", rope.base);
  }
  header.integers("attention.sliding_window_pattern", has_window, GgufType::kBool);
  header.integers("attention.head_count_kv", kv_heads);
  header.integer("attention.shared_kv_layers", sharing);
  const auto* embeddings = model.sublayers.front().residual.as<LayerEmbeddings>();
  header.integer("embedding_length_per_layer_input", embeddings != nullptr ? embeddings->width : 0);
  std::vector<int64_t> widths;
  for (const Sublayer& sublayer : model.sublayers) {
    const auto* both = sublayer.branch.as<MlpAndMoe>();
    if (const Mlp* mlp = both != nullptr ? &both->mlp : sublayer.branch.as<Mlp>()) widths.push_back(mlp->width);
  }
  if (widths.front() != widths.back()) header.integers("feed_forward_length", widths);
  if (model.logit_cap > 0) header.real("final_logit_softcapping", model.logit_cap);
}

const RegisterFamily kGemma4({.name = "Gemma 4",
                              .model_type = "gemma4",
                              .transformers_class = "Gemma4ForCausalLM",
                              .describe = describe,
                              .gguf_architecture = "gemma4",
                              .read_gguf = read,
                              .write_gguf = write,
                              .names = kNames,
                              .adjust = scale_experts,
                              .cut_config = cut_sharing_layers});

// The 12B differs only in how it takes images and sound.
const RegisterFamily kGemma4Unified({.name = "Gemma 4",
                                     .model_type = "gemma4_unified",
                                     .transformers_class = "Gemma4UnifiedForCausalLM",
                                     .describe = describe,
                                     .gguf_architecture = "gemma4",
                                     .write_gguf = write,
                                     .names = kNames,
                                     .cut_config = cut_sharing_layers});

}  // namespace
}  // namespace lockstep
