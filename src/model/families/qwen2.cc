#include <algorithm>

#include "model/families/common.h"

namespace lockstep {
namespace {

// Within its first chunk, the dual chunk attention of the "1M" models is plain attention.
void keep_to_first_chunk(const Field& config, ModelDescription& model) {
  const Field chunks = config["dual_chunk_attention_config"];
  if (!chunks.has("chunk_size")) return;
  const int size = chunks["chunk_size"].count(kMaxContext);
  model.trained_context = std::min(model.trained_context, size - chunks["local_size"].count_or_zero(size - 1));
  chunks.ignore({"original_max_position_embeddings"});
}

ModelDescription describe(const Field& config) {
  ModelDescription model = describe_stack(config);
  Attention attention = describe_attention(config, model);
  attention.input_bias = true;
  attention.output_bias = false;
  refuse_sliding_layers(config, model);
  config["use_mrope"].expect("false");
  keep_to_first_chunk(config, model);
  add_dense_layers(config, attention, model);
  return model;
}

const RegisterFamily kQwen2({.name = "Qwen2.5",
                             .model_type = "qwen2",
                             .transformers_class = "Qwen2ForCausalLM",
                             .describe = describe,
                             .gguf_architecture = "qwen2",
                             .read_gguf = read_gguf_attention,
                             .write_gguf = write_gguf_swiglu_layers});

}  // namespace
}  // namespace lockstep
