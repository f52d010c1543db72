#include "model/families/common.h"

namespace lockstep {
namespace {

constexpr int kUsualWindow = 4096;

// Llama's layers, all with one sliding window or all without.
ModelDescription describe(const Field& config) {
  ModelDescription model = describe_stack(config);
  config["attention_bias"].expect("false");
  Attention attention = describe_attention(config, model);
  attention.gguf_pairs_adjacent = true;
  if (!config.is_null("sliding_window"))
    attention.shape.window = config["sliding_window"].count(kMaxContext, kUsualWindow);
  add_dense_layers(config, attention, model);
  return model;
}

// llama.cpp runs these models as Llama, which has no window.
void write(const ModelDescription& model, GgufKeyWriter& header) {
  if (model.branches<Attention>(Place::kMixer).front()->shape.window > 0) GgufKeyWriter::refuse("sliding_window");
  write_gguf_swiglu_layers(model, header);
}

const RegisterFamily kMistral({.name = "Mistral",
                               .model_type = "mistral",
                               .transformers_class = "MistralForCausalLM",
                               .describe = describe,
                               .gguf_architecture = "llama",
                               .write_gguf = write});

}  // namespace
}  // namespace lockstep
