#include "model/files/gguf_settings.h"

#include <algorithm>

#include "model/family.h"
#include "model/files/generation_settings.h"
#include "model/files/gguf_keys.h"

namespace lockstep {

Model describe_gguf(const GgufMetadata& metadata, int vocabulary, const std::string& path) {
  const Family& family = gguf_family(metadata.find_string("general.architecture").value_or(""), path);
  GgufKeyReader header(metadata, family.gguf_architecture, path);
  Json& config = header.config = {{"model_type", family.model_type}, {"vocab_size", vocabulary}};
  header.pass_integer("embedding_length", "hidden_size", true);
  header.pass_integer("context_length", "max_position_embeddings", true);
  header.pass_integer("attention.head_count", "num_attention_heads", true);
  header.pass_integer("feed_forward_length", "intermediate_size");
  header.pass_integer("nextn_predict_layers", "mtp_num_hidden_layers");
  const auto bounded = [](int64_t count) { return std::clamp<int64_t>(count, 0, INT32_MAX); };
  config["num_hidden_layers"] = bounded(metadata.get_integer(header.use("block_count"))) -
                                bounded(config.value("mtp_num_hidden_layers", int64_t{0}));
  config["rms_norm_eps"] = metadata.get_real(header.use("attention.layer_norm_rms_epsilon"));
  family.read_gguf(header);

  Model model{.path = path, .config = std::make_shared<Field>(std::move(config), path)};
  model.description = describe_model(*model.config);
  model.description.layout = Layout::kGguf;
  header.refuse_unused_keys();
  read_gguf_generation_settings(metadata, model);
  return model;
}

GgufMetadata gguf_settings(const Model& model) {
  const ModelDescription& description = model.description;
  const Family& family = *description.family;
  if (family.write_gguf == nullptr) fail<UsageError>("{} models cannot be stored as GGUF", family.name);
  GgufMetadata metadata;
  metadata.set_string("general.architecture", std::string(family.gguf_architecture));
  metadata.set_string("general.name", model.name);
  metadata.set_integer("general.quantization_version", 2);
  GgufKeyWriter header(metadata, family.gguf_architecture);
  header.integer("block_count", description.layers + (description.draft ? 1 : 0));
  if (description.draft) header.integer("nextn_predict_layers", 1);
  header.integer("context_length", description.trained_context);
  header.integer("embedding_length", description.hidden);
  header.integer("vocab_size", description.vocabulary);
  header.real("attention.layer_norm_rms_epsilon", description.norm_epsilon);
  family.write_gguf(description, header);
  if (!metadata.contains(header.name("attention.key_length"))) {
    fail("GGUF cannot hold a model with no attention layer over all tokens");
  }
  return metadata;
}

}  // namespace lockstep
