// Models as Hugging Face folders. Each of their settings is obeyed, known to be harmless, or refused by name.
#pragma once

#include <filesystem>
#include <string>

#include "base/field.h"
#include "model/model.h"

namespace lockstep {

// A config.json, with a multimodal model's `text_config` raised to the top.
Field read_text_config(const std::filesystem::path& path);

// Fills the description and the generation defaults from `model.config`, and refuses the keys that are left.
void apply_config(Model& model);

// A model without its name and weights, which need not be there yet.
Model describe_folder(const std::string& path);
Model open_folder_model(const std::string& path);

// A matrix's format follows from its tensors. These refuse settings that would give those tensors another meaning.
// The `quantization_config` of a config.json. Unknown keys are left for the caller to refuse.
void check_quantization_config(const Field& settings);
// An hf_quant_config.json.
void check_modelopt_config(const Field& file);

// The same model cut to its first layers.
Field first_layers(const Field& config, int layers);

// The name of the tensor that holds a matrix of all of a layer's experts, given that of one expert's.
std::string fused_name(const std::string& name, const TensorSpec& spec);

}  // namespace lockstep
