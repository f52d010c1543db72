#include "model/families/family.h"

namespace lockstep {
namespace {

ModelDescription describe(const Field& config) {
  ModelDescription description = describe_attention_stack(config);
  refuse_sliding_window(config, description);
  // nanotron writes these, as for SmolLM2.
  config["rope_interleaved"].expect("false");
  config.ignore({"is_llama_config"});
  add_plain_feed_forwards(config, description);
  return description;
}

}  // namespace

const Family kLlama{.name = "Llama",
                    .model_type = "llama",
                    .transformers_class = "LlamaForCausalLM",
                    .gguf_architecture = "llama",
                    .describe = describe,
                    .gguf_pairs_adjacent = true};

}  // namespace lockstep
