#include "model/families/family.h"

namespace lockstep {
namespace {

ModelDescription describe(const Config& config) {
  ModelDescription description = describe_attention_stack(config);
  for (LayerDescription& layer : description.layers) {
    layer.input_bias = true;
    layer.output_bias = false;
  }
  add_plain_feed_forwards(config, description);
  return description;
}

}  // namespace

const Family kQwen2{.name = "Qwen2.5",
                    .model_type = "qwen2",
                    .transformers_class = "Qwen2ForCausalLM",
                    .gguf_architecture = "qwen2",
                    .describe = describe};

}  // namespace lockstep
