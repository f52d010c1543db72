#include <algorithm>

#include "model/families/family.h"

namespace lockstep {
namespace {

ModelDescription describe_mixers(const Field& config) {
  ModelDescription description = describe_attention_stack(config);
  // Qwen3-Coder spells out what the family implies.
  config["use_qk_norm"].expect("true");
  config["qkv_bias"].expect(config["attention_bias"].boolean_or(false) ? "true" : "false");
  for (LayerDescription& layer : description.layers) layer.query_key_norms = true;
  return description;
}

ModelDescription describe_dense(const Field& config) {
  ModelDescription description = describe_mixers(config);
  refuse_sliding_layers(config, description);
  add_plain_feed_forwards(config, description);
  return description;
}

ModelDescription describe_sparse(const Field& config) {
  ModelDescription description = describe_mixers(config);
  refuse_sliding_window(config, description);
  config["shared_expert_intermediate_size"].expect("0");
  ExpertShape experts = describe_experts(config);
  experts.renormalize = config["norm_topk_prob"].boolean_or(false);
  const int interval = config["decoder_sparse_step"].count(kMaxLayers, 1);
  const std::vector<int> dense = config["mlp_only_layers"].integers();
  for (int index = interval - 1; index < std::ssize(description.layers); index += interval) {
    if (std::find(dense.begin(), dense.end(), index) == dense.end()) description.layers[index].experts = experts;
  }
  add_plain_feed_forwards(config, description);
  return description;
}

}  // namespace

const Family kQwen3{.name = "Qwen3",
                    .model_type = "qwen3",
                    .transformers_class = "Qwen3ForCausalLM",
                    .gguf_architecture = "qwen3",
                    .describe = describe_dense};

const Family kQwen3Moe{.name = "Qwen3-MoE",
                       .model_type = "qwen3_moe",
                       .transformers_class = "Qwen3MoeForCausalLM",
                       .gguf_architecture = "qwen3moe",
                       .describe = describe_sparse};

}  // namespace lockstep
