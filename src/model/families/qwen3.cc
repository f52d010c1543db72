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

ModelDescription describe_experts(const Field& config, bool renormalize) {
  ModelDescription model = describe_stack(config);
  const Attention attention = describe_mixer(config, model);
  refuse_sliding_window(config, model);
  config["shared_expert_intermediate_size"].expect("0");
  Moe moe = describe_moe(config);
  moe.shape.renormalize = renormalize;
  const int interval = config["decoder_sparse_step"].count(kMaxLayers, 1);
  const std::vector<int> dense = config["mlp_only_layers"].integers();
  for (int layer = 0; layer < model.layers; ++layer) {
    const bool is_sparse = (layer + 1) % interval == 0 && std::ranges::count(dense, layer) == 0;
    model.add_layer(attention, is_sparse ? AnyBranch(moe) : describe_mlp(config), PlainResidual{});
  }
  return model;
}

ModelDescription describe_sparse(const Field& config) {
  return describe_experts(config, config["norm_topk_prob"].boolean_or(false));
}

ModelDescription describe_sparse_multimodal(const Field& config) {
  config["norm_topk_prob"].expect("true");
  return describe_experts(config, true);
}

void read_sparse(GgufKeyReader& header) {
  read_gguf_attention(header);
  read_gguf_moe(header);
  header.config["norm_topk_prob"] = header.metadata.find_bool(header.use("expert_weights_norm")).value_or(true);
}

// Qwen3-VL's text model is Qwen3's. The key counts the layers that an image adds features to.
template <auto kRead>
void read_multimodal(GgufKeyReader& header) {
  kRead(header);
  header.use("n_deepstack_layers");
}

void write_multimodal(const ModelDescription& model, GgufKeyWriter& header) {
  write_gguf_swiglu_layers(model, header);
  // As released: height and width each turn 20 pairs of 64.
  const int pairs = model.branches<Attention>(Place::kMixer).front()->shape.rotary_size / 2;
  const int spatial = pairs * 5 / 16;
  header.integers("rope.dimension_sections", {pairs - 2 * spatial, spatial, spatial, 0});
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

const RegisterFamily kQwen3Vl({.name = "Qwen3-VL",
                               .model_type = "qwen3_vl",
                               .transformers_class = "Qwen3VLForConditionalGeneration",
                               .describe = describe_dense,
                               .gguf_architecture = "qwen3vl",
                               .read_gguf = read_multimodal<read_gguf_attention>,
                               .write_gguf = write_multimodal});

const RegisterFamily kQwen3VlMoe({.name = "Qwen3-VL-MoE",
                                  .model_type = "qwen3_vl_moe",
                                  .transformers_class = "Qwen3VLMoeForConditionalGeneration",
                                  .describe = describe_sparse_multimodal,
                                  .gguf_architecture = "qwen3vlmoe",
                                  .read_gguf = read_multimodal<read_sparse>,
                                  .write_gguf = write_multimodal});

}  // namespace
}  // namespace lockstep
