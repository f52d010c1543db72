#include "model/families/qwen_hybrid.h"

namespace lockstep {
namespace {

ModelDescription describe(const Field& config) {
  DeltaRule delta_rule = describe_gated_deltanet(config);
  delta_rule.inputs = DeltaInputs::kByKeyHead;
  Moe moe = describe_moe_with_shared_expert(config);
  moe.shape.renormalize = config["norm_topk_prob"].boolean_or(true);
  // The released files hold an MTP head that their config does not mention.
  return describe_qwen_hybrid(config, delta_rule, moe, 1);
}

void write(const ModelDescription& model, GgufKeyWriter& header) {
  if (!model.branches<Moe>(Place::kMlp).front()->shape.renormalize) GgufKeyWriter::refuse("norm_topk_prob");
  write_qwen_hybrid(model, header);
}

const RegisterFamily kQwen3Next({.name = "Qwen3-Next",
                                 .model_type = "qwen3_next",
                                 .transformers_class = "Qwen3NextForCausalLM",
                                 .describe = describe,
                                 .gguf_architecture = "qwen3next",
                                 .read_gguf = read_qwen_hybrid_moe,
                                 .write_gguf = write,
                                 .names = kQwenHybridNames,
                                 .adjust = centre_norms});

}  // namespace
}  // namespace lockstep
