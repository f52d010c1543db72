#include "model/families/qwen_hybrid.h"

namespace lockstep {
namespace {

ModelDescription describe_dense(const Field& config) {
  return describe_qwen_hybrid(config, describe_gated_deltanet(config), describe_mlp(config));
}

ModelDescription describe_sparse(const Field& config) {
  config["norm_topk_prob"].expect("true");
  return describe_qwen_hybrid(config, describe_gated_deltanet(config), describe_moe_with_shared_expert(config));
}

void write(const ModelDescription& model, GgufKeyWriter& header) {
  write_qwen_hybrid(model, header);
  for (const Attention* attention : model.branches<Attention>(Place::kMixer)) {
    if (attention != nullptr) write_rope_sections(attention->shape, header);
  }
}

const RegisterFamily kQwen35({.name = "Qwen3.5",
                              .model_type = "qwen3_5",
                              .transformers_class = "Qwen3_5ForCausalLM",
                              .describe = describe_dense,
                              .gguf_architecture = "qwen35",
                              .read_gguf = read_qwen_hybrid,
                              .write_gguf = write,
                              .names = kQwenHybridNames,
                              .adjust = centre_norms});

const RegisterFamily kQwen35Moe({.name = "Qwen3.5-MoE",
                                 .model_type = "qwen3_5_moe",
                                 .transformers_class = "Qwen3_5MoeForCausalLM",
                                 .describe = describe_sparse,
                                 .gguf_architecture = "qwen35moe",
                                 .read_gguf = read_qwen_hybrid_moe,
                                 .write_gguf = write,
                                 .names = kQwenHybridNames,
                                 .adjust = centre_norms});

}  // namespace
}  // namespace lockstep
