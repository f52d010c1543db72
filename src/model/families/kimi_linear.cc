#include <array>
#include <utility>

#include "model/families/latent_hybrid.h"

namespace lockstep {
namespace {

constexpr std::array kNames = std::to_array<TensorName>({
    {Role::kRouter, "block_sparse_moe.gate.weight"},
    {Role::kSelectionBias, "block_sparse_moe.gate.e_score_correction_bias"},
    {Role::kExpertGate, "block_sparse_moe.experts.{}.w1.weight"},
    {Role::kExpertUp, "block_sparse_moe.experts.{}.w3.weight"},
    {Role::kExpertDown, "block_sparse_moe.experts.{}.w2.weight"},
    {Role::kSharedGate, "block_sparse_moe.shared_experts.gate_proj.weight"},
    {Role::kSharedUp, "block_sparse_moe.shared_experts.up_proj.weight"},
    {Role::kSharedDown, "block_sparse_moe.shared_experts.down_proj.weight"},
    {Role::kGate, "mlp.gate_proj.weight"},
    {Role::kUp, "mlp.up_proj.weight"},
    {Role::kDown, "mlp.down_proj.weight"},
    // transformers saves the dense layer under the name of the sparse ones.
    {Role::kGate, "block_sparse_moe.gate_proj.weight"},
    {Role::kUp, "block_sparse_moe.up_proj.weight"},
    {Role::kDown, "block_sparse_moe.down_proj.weight"},
});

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
  ModelDescription description = describe_latent_hybrid(config, {.first_listed_layer = 1, .routed_scale = 2.446F});
  description.latent_epsilon = 1e-6F;  // The model's code does not pass the config's on.
  return description;
}

}  // namespace

const Family kKimiLinear{.name = "Kimi Linear",
                         .model_type = "kimi_linear",
                         .transformers_class = "KimiLinearForCausalLM",
                         .gguf_architecture = "kimi-linear",
                         .describe = describe,
                         .decay_rate_in_4d = true,
                         .names = kNames};

}  // namespace lockstep
