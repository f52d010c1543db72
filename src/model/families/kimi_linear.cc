#include <algorithm>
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

constexpr int kGgufSigmoid = 2;  // as `expert_gating_func`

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

void read(GgufKeyReader& header) {
  const GgufMetadata& metadata = header.metadata;
  Json& config = header.config;
  read_gguf_attention(header);
  // A layer without key heads is linear.
  for (const int64_t heads : metadata.integers(header.use("attention.head_count_kv"))) {
    config["layer_types"].push_back(heads == 0 ? "linear_attention" : "full_attention");
  }
  const double shared = metadata.get_real(header.use("rope.dimension_count"));
  config["qk_rope_head_dim"] = shared;
  config["qk_nope_head_dim"] = metadata.get_real(header.use("attention.key_length_mla")) - shared;
  header.pass_integer("attention.value_length_mla", "v_head_dim");
  header.pass_integer("attention.q_lora_rank", "q_lora_rank");
  header.pass_integer("attention.kv_lora_rank", "kv_lora_rank");
  header.pass_integer("attention.head_count", "linear_num_heads");
  header.pass_integer("kda.head_dim", "linear_head_dim");
  header.pass_integer("ssm.conv_kernel", "linear_conv_kernel_dim");

  read_gguf_moe(header);
  header.pass_integer("leading_dense_block_count", "first_k_dense_replace");
  header.pass_integer("expert_shared_count", "n_shared_experts");
  header.pass_integer("expert_group_count", "n_group");
  header.pass_integer("expert_group_used_count", "topk_group");
  config["routed_scaling_factor"] = header.real("expert_weights_scale").value_or(1);
  config["norm_topk_prob"] = metadata.find_bool(header.use("expert_weights_norm")).value_or(true);
  const int64_t gating = metadata.find_integer(header.use("expert_gating_func")).value_or(kGgufSigmoid);
  if (gating != kGgufSigmoid) config["scoring_func"] = fmt::format("expert_gating_func {}", gating);
}

void write_mla(const Mla& mla, GgufKeyWriter& header) {
  const LatentShape& shape = mla.shape;
  header.integer("attention.head_count", shape.heads);
  if (mla.query_rank > 0) header.integer("attention.q_lora_rank", mla.query_rank);
  header.integer("attention.kv_lora_rank", shape.latent_size);
  header.integer("attention.key_length", shape.latent_size + shape.shared_size);
  header.integer("attention.value_length", shape.latent_size);
  header.integer("attention.key_length_mla", shape.key_size + shape.shared_size);
  header.integer("attention.value_length_mla", shape.value_size);
  header.rope({}, {.rotary_size = shape.shared_size});
}

void write(const ModelDescription& model, GgufKeyWriter& header) {
  write_gguf_swiglu_layers(model, header);
  std::vector<int64_t> kv_heads;
  for (const Sublayer& sublayer : model.sublayers) {
    if (const auto* mla = sublayer.branch.as<Mla>()) {
      kv_heads.push_back(1);
      write_mla(*mla, header);
    } else if (const auto* kda = sublayer.branch.as<DeltaRule>()) {
      kv_heads.push_back(0);
      if (kda->shape.decay_floor != 0) GgufKeyWriter::refuse("gate_lower_bound");
      header.integer("ssm.conv_kernel", kConvTaps);
      header.integer("kda.head_dim", kda->shape.head_size);
    } else if (const auto* moe = sublayer.branch.as<Moe>()) {
      header.integer("expert_gating_func", kGgufSigmoid);
      header.integer("expert_shared_count", moe->shape.shared_width / moe->shape.width);
      header.real("expert_weights_scale", moe->shape.routed_scale);
    }
  }
  header.integers("attention.head_count_kv", kv_heads);
  const std::vector<const Mlp*> dense = model.branches<Mlp>(Place::kMlp);
  header.integer("leading_dense_block_count", std::ranges::find(dense, nullptr) - dense.begin());
}

const RegisterFamily kKimiLinear({.name = "Kimi Linear",
                                  .model_type = "kimi_linear",
                                  .transformers_class = "KimiLinearForCausalLM",
                                  .describe = describe,
                                  .gguf_architecture = "kimi-linear",
                                  .read_gguf = read,
                                  .write_gguf = write,
                                  .names = kNames,
                                  .adjust = adjust,
                                  .cut_config = cut_layer_numbers});

}  // namespace
}  // namespace lockstep
