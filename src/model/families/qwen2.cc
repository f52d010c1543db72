#include <algorithm>

#include "model/families/family.h"

namespace lockstep {
namespace {

// Within its first chunk, the dual chunk attention of the "1M" models is plain attention.
void keep_to_first_chunk(const Field& config, ModelDescription& description) {
  const Field chunks = config["dual_chunk_attention_config"];
  if (!chunks.has("chunk_size")) return;
  const int size = chunks["chunk_size"].count(kMaxContext);
  description.trained_context =
      std::min(description.trained_context, size - chunks["local_size"].count_or_zero(size - 1));
  chunks.ignore({"original_max_position_embeddings"});
}

ModelDescription describe(const Field& config) {
  ModelDescription description = describe_attention_stack(config);
  refuse_sliding_layers(config, description);
  config["use_mrope"].expect("false");
  keep_to_first_chunk(config, description);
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
