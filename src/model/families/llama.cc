#include "model/families/common.h"

namespace lockstep {
namespace {

ModelDescription describe(const Field& config) {
  ModelDescription model = describe_stack(config);
  Attention attention = describe_attention(config, model);
  attention.gguf_pairs_adjacent = true;
  refuse_sliding_window(config, model);
  // nanotron writes these, as for SmolLM2.
  config["rope_interleaved"].expect("false");
  config.ignore({"is_llama_config"});
  add_dense_layers(config, attention, model);
  return model;
}

const RegisterFamily kLlama({.name = "Llama",
                             .model_type = "llama",
                             .transformers_class = "LlamaForCausalLM",
                             .describe = describe,
                             .gguf_architecture = "llama",
                             .read_gguf = read_gguf_attention,
                             .write_gguf = write_gguf_swiglu_layers});

}  // namespace
}  // namespace lockstep
