#include "model/files/folder.h"

#include <nlohmann/json.hpp>

#include "formats/untrusted.h"
#include "model/family.h"
#include "model/files/generation_settings.h"
#include "model/files/pooling_settings.h"

namespace lockstep {
namespace {

// Keys that change no reply to text, in any family.
void ignore_harmless_keys(const Field& config) {
  // Where the file came from.
  config.ignore({"_*", "*_version", "name_or_path", "model_name", "unsloth_*", "transformers.js_config"});
  // Training.
  config.ignore({"initializer_range", "*dropout*", "*_pdrop", "*aux_loss*", "router_z_loss_coef", "pretraining_tp",
                 "gradient_checkpointing", "neftune_noise_alpha", "finetuning_task"});
  // How transformers computes and what it returns. The stored type is each tensor's own.
  config.ignore({"dtype", "torch_dtype", "use_bfloat16", "use_cache", "cache_implementation", "attn_implementation",
                 "use_flash_attn", "chunk_size_feed_forward", "torchscript", "tf_legacy_loss", "return_dict",
                 "output_attentions", "output_hidden_states", "output_router_logits", "is_decoder",
                 "tie_encoder_decoder"});
  // Labels count only on a classifier, and any embedding may be cut short.
  config.ignore({"is_matryoshka", "matryoshka_dimensions"});
  config.ignore({"id2label", "label2id", "num_labels", "problem_type", "task_specific_params"});
  // The tokenizer's business, and other names for the context.
  config.ignore({"tokenizer_class", "tokenizer_padding_side", "tokenizer_model_max_length", "model_max_length",
                 "max_sequence_length", "seq_length"});
  config.ignore({"bos_token_id", "pad_token_id", "sep_token_id", "unk_token_id", "mask_token_id", "end_token_id"});
  // Images and sound.
  config.ignore({"vision_*", "audio_*", "image_*", "video_*", "boi_token_*", "eoi_token_*", "boa_token_*",
                 "eoa_token_*", "mm_tokens_per_image", "language_model_only", "scale_factor"});
  // An MTP head only drafts.
  config.ignore({"num_nextn_predict_layers", "mtp_*"});
}

void refuse_what_the_family_left(const Field& config) {
  if (config.has("auto_map") && !config["auto_map"].is_known() && !config["auto_map"].members().empty()) {
    config.refuse(
        "\"auto_map\" names code of the model's own, which is not run; if the model is its family's without "
        "a change, remove the key from the file");
  }
  config["is_causal"].expect("true");
  for (const char* key :
       {"is_encoder_decoder", "add_cross_attention", "use_bidirectional_attention", "use_sliding_window"}) {
    if (!config[key].is_known()) config[key].expect("false");
  }
  ignore_harmless_keys(config);
  config.refuse_unknown_keys();
}

}  // namespace

Field read_text_config(const std::filesystem::path& path) {
  const Field whole = Field::read(path);
  if (!whole.has("text_config")) return whole;
  const Field inner = whole["text_config"];
  inner.ignore({"*"});  // checked once it is raised
  const Family& family = config_family(whole.has("model_type") ? whole : inner);
  const bool is_wrapped = inner["model_type"].string_or("none") == family.text_model_type;
  if (inner.has("model_type") && !is_wrapped && &config_family(inner) != &family) {
    whole.refuse("\"model_type\" and that of \"text_config\" name different families");
  }

  Json text = inner.json();
  const auto raise = [&](const char* key) {
    if (whole.has(key)) text[key] = whole.json().at(key);
    whole.ignore({key});
  };
  for (const char* key : {"tie_word_embeddings", "quantization_config", "quantization", "architectures", "auto_map",
                          "is_causal", "id2label", "num_labels", "problem_type", "sentence_transformers"})
    raise(key);
  for (const char* key : {"model_type", "dtype", "torch_dtype"}) {
    if (!inner.has(key)) raise(key);
  }
  if (is_wrapped) raise("model_type");
  std::vector<int> stops = inner["eos_token_id"].integers();
  for (const int token : whole["eos_token_id"].integers()) stops.push_back(token);
  text["eos_token_id"] = stops;
  // Trainers copy settings of the text model, such as its width, to the top.
  for (const auto& [key, value] : whole.json().items()) {
    if (inner.has(key) && inner.json().at(key) == value) whole.ignore({key.c_str()});
  }
  ignore_harmless_keys(whole);
  whole.refuse_unknown_keys();
  return {std::move(text), path.string()};
}

void apply_config(Model& model) {
  const Field& config = *model.config;
  model.description = describe_model(config);
  read_head(config, model);
  if (config.has("quantization") && !config["quantization"].is_known()) {
    config.refuse("\"quantization\" marks weights in MLX's formats, which are not supported; use the original model");
  }
  if (!config["quantization_config"].is_known()) check_quantization_config(config["quantization_config"]);
  read_generation_settings_of_config(config, model);
  refuse_what_the_family_left(config);
}

Model describe_folder(const std::string& path) {
  const std::filesystem::path folder = path;
  if (!exists(folder / "config.json")) fail("{} has no config.json; for a GGUF model, name the file itself", path);
  Model model{.path = path, .config = std::make_shared<Field>(read_text_config(folder / "config.json"))};
  apply_config(model);
  if (exists(folder / "modules.json")) read_sentence_transformers(folder, model);
  if (const auto file = folder / "hf_quant_config.json"; exists(file)) check_modelopt_config(Field::read(file));
  if (const auto file = folder / "generation_config.json"; exists(file))
    read_generation_config(Field::read(file), model);
  return model;
}

Field first_layers(const Field& config, int layers) {
  const int all = config["num_hidden_layers"].integer_or(0);
  if (layers < 1 || layers > all) {
    fail<UsageError>("{} has {} layers, so it cannot be cut to {}", config.source(), all, layers);
  }
  Json cut = config.json();
  cut["num_hidden_layers"] = layers;
  for (auto& [key, list] : cut.items()) {
    // transformers' lists with an entry for each layer.
    if (key.ends_with("_types") && list.is_array() && std::ssize(list) > layers)
      list.erase(list.begin() + layers, list.end());
  }
  if (const Family& family = config_family(config); family.cut_config != nullptr)
    family.cut_config(config, layers, cut);
  return {std::move(cut), config.source()};
}

}  // namespace lockstep
