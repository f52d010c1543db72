#include <array>
#include <utility>

#include "model/families/latent_hybrid.h"

namespace lockstep {
namespace {

constexpr std::array kNames = std::to_array<TensorName>({
    {"ffn_gate_inp.weight", "block_sparse_moe.gate.weight"},
    {"exp_probs_b.bias", "block_sparse_moe.gate.e_score_correction_bias"},
    {"ffn_gate_exps.weight", "block_sparse_moe.experts.{}.w1.weight"},
    {"ffn_up_exps.weight", "block_sparse_moe.experts.{}.w3.weight"},
    {"ffn_down_exps.weight", "block_sparse_moe.experts.{}.w2.weight"},
    {"ffn_gate_shexp.weight", "block_sparse_moe.shared_experts.gate_proj.weight"},
    {"ffn_up_shexp.weight", "block_sparse_moe.shared_experts.up_proj.weight"},
    {"ffn_down_shexp.weight", "block_sparse_moe.shared_experts.down_proj.weight"},
});

void adjust(TensorSpec& spec) {
  if (spec.name == kDecayRate.name) spec.safetensors_shape = spec.gguf_shape = {1, 1, spec.rows, 1};
  // transformers saves the dense layer under the name of the sparse ones.
  if (spec.name == "ffn_gate.weight") spec.other_safetensors = "block_sparse_moe.gate_proj.weight";
  if (spec.name == "ffn_up.weight") spec.other_safetensors = "block_sparse_moe.up_proj.weight";
  if (spec.name == "ffn_down.weight") spec.other_safetensors = "block_sparse_moe.down_proj.weight";
}

// The released folder names its own code, which is the model that we run. A copy may put "owner/repo--" in front.
void accept_released_code(const Field& config) {
  const Field classes = config["auto_map"];
  for (const auto& [key, released] : {std::pair{"AutoConfig", "configuration_kimi.KimiLinearConfig"},
                                      {"AutoModel", "modeling_kimi.KimiLinearModel"},
                                      {"AutoModelForCausalLM", "modeling_kimi.KimiLinearForCausalLM"}}) {
    if (!classes[key].string_or("").ends_with(fmt::format("--{}", released)))
      classes[key].expect(fmt::format("\"{}\"", released));
  }
}

ModelDescription describe(const Field& config) {
  accept_released_code(config);
  LatentHybrid parts{.mla = describe_mla(config), .moe = describe_sigmoid_moe(config, 2.446F), .first_listed_layer = 1};
  parts.mla.norm_epsilon = 1e-6F;  // The model's code does not pass the config's on.
  return describe_latent_hybrid(config, parts);
}

void write(const ModelDescription& model, GgufKeyWriter& header) {
  for (const DeltaRule* kda : model.branches<DeltaRule>(Place::kMixer)) {
    if (kda != nullptr && kda->shape.decay_floor != 0) GgufKeyWriter::refuse("gate_lower_bound");
  }
  write_gguf_latent_hybrid(model, header);
}

const RegisterFamily kKimiLinear({.name = "Kimi Linear",
                                  .model_type = "kimi_linear",
                                  .transformers_class = "KimiLinearForCausalLM",
                                  .describe = describe,
                                  .gguf_architecture = "kimi-linear",
                                  .read_gguf = read_gguf_latent_hybrid,
                                  .write_gguf = write,
                                  .names = kNames,
                                  .adjust = adjust,
                                  .cut_config = cut_layer_numbers});

}  // namespace
}  // namespace lockstep
