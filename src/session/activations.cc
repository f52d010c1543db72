#include "session/activations.h"

#include <algorithm>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "backend/factory/factory.h"
#include "base/field.h"
#include "base/json.h"
#include "base/strings.h"
#include "model/weights/weights.h"

namespace lockstep {
namespace {

// Adds, for each statement about FP8 matrices in a quantization_config, whether it gives them 8-bit inputs.
void read_statements(const Json& settings, std::vector<bool>& statements) {
  // transformers' own FP8, whose `activation_scheme` only says where the scales come from.
  if (json_member(settings, "quant_method") == "fp8") statements.push_back(true);
  // ModelOpt ends the name of a weight-only algorithm in _WO.
  const auto read_algorithm = [&](const Json& owner) {
    const Json& algorithm = json_member(owner, "quant_algo");
    const std::string name = algorithm.is_string() ? to_lower(algorithm.get<std::string>()) : "";
    if (name.starts_with("fp8")) statements.push_back(!name.ends_with("_wo"));
  };
  read_algorithm(settings);
  for (const Json& layer : json_member(settings, "quantized_layers")) read_algorithm(layer);
  // compressed-tensors
  for (const Json& group : json_member(settings, "config_groups")) {
    const auto has_8_bits = [&](const char* key) { return json_member(json_member(group, key), "num_bits") == 8; };
    const bool is_integer = json_member(json_member(group, "weights"), "type") == "int";
    if (has_8_bits("weights") && !is_integer) statements.push_back(has_8_bits("input_activations"));
  }
}

bool has_fp8_matrix(const ModelWeights& weights) {
  return std::ranges::any_of(weights.specs(), [&](const TensorSpec& spec) {
    return spec.is_matrix() && weights.matrix(spec.key()).type == DType::kFp8;
  });
}

}  // namespace

bool is_quantized_for_fp8_inputs(const Model& model) {
  if (!has_fp8_matrix(*model.weights)) return false;
  if (model.is_twin()) return true;
  std::vector<bool> statements;
  read_statements(json_member(model.config->json(), "quantization_config"), statements);
  if (const auto path = std::filesystem::path(model.path) / "hf_quant_config.json"; exists(path)) {
    const Field file = Field::read(path);
    read_statements(file["quantization"].otherwise(file).json(), statements);
  }
  return !statements.empty() && std::ranges::count(statements, false) == 0;
}

BackendOptions with_activations_for(const Model& model, BackendOptions options) {
  if (options.activation_bits != kActivationsOfCheckpoint) return options;
  options.activation_bits = is_quantized_for_fp8_inputs(model) && has_fp8_tensor_cores(options) ? 8 : 16;
  return options;
}

}  // namespace lockstep
