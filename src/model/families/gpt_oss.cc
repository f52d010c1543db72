#include <array>
#include <string>
#include <vector>

#include "model/families/common.h"

namespace lockstep {
namespace {

constexpr std::array kNames = std::to_array<TensorName>({
    {"ffn_norm.weight", "", "post_attention_norm.weight"},
    {"ffn_gate_inp.weight", "mlp.router.weight"},
});

constexpr float kUsualLimit = 7;
constexpr int kUsualWindow = 128;

void fuse_experts(TensorSpec& spec) {
  if (spec.experts > 0) spec.fused.transposed = true;
  if (spec.name.starts_with("ffn_gate_exps.")) spec.fused.alternate = 0;
  if (spec.name.starts_with("ffn_up_exps.")) spec.fused.alternate = 1;
}

bool usually_has_window(int layer) { return layer % 2 == 0; }

Attention describe_mixer(const Field& config, ModelDescription& model) {
  // transformers' defaults for these are not those of the other families.
  if (!config.has("head_dim")) config["head_dim"].refuse("is missing");
  const Field rope = config[config.has("rope_scaling") ? "rope_scaling" : "rope_parameters"];
  const bool has_base =
      rope.has("rope_theta") || config.has("rope_theta") || config["rope_parameters"].has("rope_theta");
  if (rope.members().empty() || !has_base) {
    config.refuse("\"rope_parameters\" must be given, with \"rope_theta\"");
  }
  Attention attention = describe_attention(config, model);
  attention.input_bias = attention.output_bias = config["attention_bias"].boolean_or(true);
  attention.sinks = true;
  return attention;
}

Moe describe_experts(const Field& config) {
  const int experts = config.first_of({"num_local_experts", "num_experts"}).count(kMaxExperts);
  config["hidden_act"].expect(R"("silu")");
  config["swiglu_alpha"].expect("1.702");
  return {{.experts = experts,
           .active = config["num_experts_per_tok"].count(experts),
           .width = config["intermediate_size"].count(kMaxWidth / 2),
           .gating = {Activation::kQuickGelu, static_cast<float>(config["swiglu_limit"].positive(kUsualLimit)), 1},
           .biased = true}};
}

ModelDescription describe(const Field& config) {
  ModelDescription model = describe_stack(config);
  model.norm_epsilon = static_cast<float>(config["rms_norm_eps"].positive(1e-5));
  // The release repeats "num_experts_per_tok" and YaRN's original context under these names.
  config.ignore({"experts_per_token", "initial_context_length"});
  Attention attention = describe_mixer(config, model);
  const Moe moe = describe_experts(config);
  const int window = config["sliding_window"].count(kMaxContext, kUsualWindow);
  const std::vector<std::string> types = per_layer_texts(config, "layer_types", model);
  for (int layer = 0; layer < model.layers; ++layer) {
    const bool has_window = types.empty() ? usually_has_window(layer) : types[layer] == "sliding_attention";
    if (!types.empty() && !has_window && types[layer] != "full_attention") {
      config.refuse("the layer type \"{}\" is not supported", types[layer]);
    }
    attention.shape.window = has_window ? window : 0;
    model.add_layer(attention, moe, PlainResidual{});
  }
  return model;
}

void read(GgufKeyReader& header) {
  read_gguf_attention(header);
  header.pass_integer("expert_count", "num_local_experts", true);
  header.pass_integer("expert_used_count", "num_experts_per_tok", true);
  header.pass_integer("expert_feed_forward_length", "intermediate_size");
  header.pass_integer("attention.sliding_window", "sliding_window", true);
  // Most files are older than this key, and the models that they hold do not truncate.
  Json& rope = header.config["rope_parameters"];
  if (rope.contains("truncate") && !header.metadata.contains(header.use("rope.scaling.yarn_truncate"))) {
    rope["truncate"] = false;
  }
}

void write(const ModelDescription& model, GgufKeyWriter& header) {
  write_gguf_layers(model, header, Activation::kQuickGelu);
  const std::vector<const Attention*> mixers = model.branches<Attention>(Place::kMixer);
  for (int layer = 0; layer < model.layers; ++layer) {
    if ((mixers[layer]->shape.window > 0) != usually_has_window(layer)) GgufKeyWriter::refuse("layer_types");
  }
  const ExpertShape& experts = model.branches<Moe>(Place::kMlp).front()->shape;
  if (experts.gating.limit != kUsualLimit) GgufKeyWriter::refuse("swiglu_limit");
  if (!mixers.front()->input_bias) GgufKeyWriter::refuse("attention_bias");
  header.integer("attention.sliding_window", mixers.front()->shape.window);
  header.integer("feed_forward_length", experts.width);
  if (const auto& yarn = mixers.front()->rope.yarn) {
    header.metadata.set_bool(header.name("rope.scaling.yarn_truncate"), yarn->truncates);
  }
}

const RegisterFamily kGptOss({.name = "gpt-oss",
                              .model_type = "gpt_oss",
                              .transformers_class = "GptOssForCausalLM",
                              .describe = describe,
                              .gguf_architecture = "gpt-oss",
                              .read_gguf = read,
                              .write_gguf = write,
                              .names = kNames,
                              .adjust = fuse_experts});

}  // namespace
}  // namespace lockstep
