#include <algorithm>

#include "model/families/common.h"

namespace lockstep {
namespace {

Attention describe_mixer(const Field& config, ModelDescription& model) {
  Attention attention = describe_attention(config, model);
  attention.query_key_norms = true;
  // Qwen3-Coder spells out what the family implies.
  config["use_qk_norm"].expect("true");
  config["qkv_bias"].expect(attention.input_bias ? "true" : "false");
  return attention;
}

ModelDescription describe_dense(const Field& config) {
  ModelDescription model = describe_stack(config);
  add_dense_layers(config, describe_mixer(config, model), model);
  refuse_sliding_layers(config, model);
  return model;
}

ModelDescription describe_sparse(const Field& config) {
  ModelDescription model = describe_stack(config);
  const Attention attention = describe_mixer(config, model);
  refuse_sliding_window(config, model);
  config["shared_expert_intermediate_size"].expect("0");
  Moe moe = describe_moe(config);
  moe.shape.renormalize = config["norm_topk_prob"].boolean_or(false);
  const int interval = config["decoder_sparse_step"].count(kMaxLayers, 1);
  const std::vector<int> dense = config["mlp_only_layers"].integers();
  for (int layer = 0; layer < model.layers; ++layer) {
    const bool is_sparse = (layer + 1) % interval == 0 && std::ranges::count(dense, layer) == 0;
    model.add_layer(attention, is_sparse ? AnyBranch(moe) : describe_mlp(config), PlainResidual{});
  }
  return model;
}

void read_sparse(GgufKeyReader& header) {
  read_gguf_attention(header);
  read_gguf_moe(header);
  header.config["norm_topk_prob"] = header.metadata.find_bool(header.use("expert_weights_norm")).value_or(true);
}

const RegisterFamily kQwen3({.name = "Qwen3",
                             .model_type = "qwen3",
                             .transformers_class = "Qwen3ForCausalLM",
                             .describe = describe_dense,
                             .gguf_architecture = "qwen3",
                             .read_gguf = read_gguf_attention,
                             .write_gguf = write_gguf_swiglu_layers});

const RegisterFamily kQwen3Moe({.name = "Qwen3-MoE",
                                .model_type = "qwen3_moe",
                                .transformers_class = "Qwen3MoeForCausalLM",
                                .describe = describe_sparse,
                                .gguf_architecture = "qwen3moe",
                                .read_gguf = read_sparse,
                                .write_gguf = write_gguf_swiglu_layers});

}  // namespace
}  // namespace lockstep
