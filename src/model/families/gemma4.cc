#include <array>
#include <cmath>
#include <string>

#include "formats/scalars.h"
#include "model/families/common.h"

namespace lockstep {
namespace {

constexpr std::array kNames = std::to_array<TensorName>({
    {"ffn_norm.weight", "pre_feedforward_layernorm.weight"},
    {"ffn_gate_inp.weight", "router.proj.weight"},
    {"ffn_gate_exps.weight", "experts.{}.gate_proj.weight"},
    {"ffn_up_exps.weight", "experts.{}.up_proj.weight"},
    {"ffn_down_exps.weight", "experts.{}.down_proj.weight"},
});

constexpr int kGlobalInterval = 6;

void scale_experts(TensorSpec& spec) {
  if (spec.experts > 0 && spec.use == Use::kDown) spec.expert_scales = "router.per_expert_scale";
}

void refuse_unsupported_parts(const Field& config) {
  if (config["hidden_size_per_layer_input"].integer_or(0) > 0 || config["num_kv_shared_layers"].integer_or(0) > 0) {
    config.refuse("embeddings for each layer and shared keys, as in Gemma 4 E2B and E4B, are not supported");
  }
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
  config.ignore({"vocab_size_per_layer_input", "use_double_wide_mlp", "attention_k_eq_v", "global_head_dim", "head_dim",
                 "num_global_key_value_heads", "sliding_window", "num_experts", "top_k_experts",
                 "moe_intermediate_size", "expert_intermediate_size", "num_experts_per_tok"});
  config["rope_parameters"].ignore({"full_attention", "sliding_attention"});
  for (int layer = layers; layer < kMaxLayers && config.has("per_layer_config"); ++layer) {
    own_settings(config, layer).ignore({"*"});  // of a twin with fewer layers
  }
}

Attention describe_mixer(const Field& config, int index, const std::string& type) {
  const bool is_global = type == "full_attention";
  if (!is_global && type != "sliding_attention") config.refuse("the layer type \"{}\" is not supported", type);
  const bool values_from_keys = is_global && config["attention_k_eq_v"].boolean_or(false);
  AttentionShape shape{.heads = config["num_attention_heads"].count(kMaxHeads),
                       .kv_heads = config["num_key_value_heads"].count(kMaxHeads),
                       .head_size = is_global ? config["global_head_dim"].count(kMaxHeadSize, 512)
                                              : config["head_dim"].count(kMaxHeadSize),
                       .window = is_global ? 0 : config["sliding_window"].count(kMaxContext)};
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

ModelDescription describe(const Field& config) {
  refuse_unsupported_parts(config);
  ModelDescription model = describe_stack(config);
  model.tied_embeddings = config["tie_word_embeddings"].boolean_or(true);
  model.logit_cap = static_cast<float>(config["final_logit_softcapping"].real(0));
  // The model was trained with the factor rounded to its weights' type.
  const float scale = std::sqrt(static_cast<float>(model.hidden));
  model.embedding_scale =
      config[config.has("dtype") ? "dtype" : "torch_dtype"].string_or("") == "float32" ? scale : round_to_bf16(scale);

  const Mlp dense{describe_mlp(config).width, {Activation::kGelu}};
  AnyBranch mlp = dense;
  if (config["enable_moe_block"].boolean_or(false)) {
    Moe moe = describe_moe(config);
    moe.shape.gating = dense.gating;
    mlp = MlpAndMoe{dense, moe};
  }
  const std::vector<std::string> types = per_layer_texts(config, "layer_types", model);
  for (int layer = 0; layer < model.layers; ++layer) {
    const bool is_usually_global = (layer + 1) % kGlobalInterval == 0 || layer + 1 == model.layers;
    const std::string type = !types.empty() ? types[layer] : is_usually_global ? "full_attention" : "sliding_attention";
    model.add_layer(describe_mixer(config, layer, type), mlp, NormedResidual{});
  }
  ignore_settings_of_absent_parts(config, model.layers);
  return model;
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
  read_gguf_moe(header);
  config["enable_moe_block"] = config.value("num_experts", int64_t{0}) > 0;
}

void write(const ModelDescription& model, GgufKeyWriter& header) {
  write_gguf_layers(model, header, Activation::kGelu);
  std::vector<int64_t> has_window;
  std::vector<int64_t> kv_heads;
  for (const Attention* attention : model.branches<Attention>(Place::kMixer)) {
    const AttentionShape& shape = attention->shape;
    const RopeDescription& rope = attention->rope;
    has_window.push_back(shape.window > 0 ? 1 : 0);
    kv_heads.push_back(shape.kv_heads);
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
  header.integer("embedding_length_per_layer_input", 0);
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
                              .adjust = scale_experts});

}  // namespace
}  // namespace lockstep
