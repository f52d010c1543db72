#include "model/report.h"

#include <map>
#include <nlohmann/json.hpp>

#include "base/log.h"
#include "base/strings.h"
#include "base/units.h"
#include "model/cost.h"
#include "model/family.h"
#include "model/programs.h"
#include "model/vision/tower.h"

namespace lockstep {
namespace {

std::map<std::string, int64_t> bytes_by_type(const Model& model) {
  std::map<std::string, int64_t> bytes;
  for (const TensorSpec& spec : model.weights->specs()) {
    if (!spec.is_matrix() || spec.layer == model.description.draft_index()) continue;
    const MatrixView& matrix = model.weights->matrix(spec.key());
    bytes[std::string(dtype_name(matrix.type))] += spec.copies() * stored_bytes(matrix);
  }
  return bytes;
}

Json generation_json(const GenerationDefaults& defaults) {
  Json json = {{"stop_tokens", defaults.stop_tokens}};
  // Through text, so that 0.6 does not become 0.6000000238418579.
  const auto add = [&](const char* key, const auto& value) {
    if (value) json[key] = parse_json(fmt::format("{}", *value), key);
  };
  for_each_sampling_option([&](const SamplingOption& option, const auto& value) { add(option.name, value); },
                           defaults.sampling);
  add("max_tokens", defaults.max_tokens);
  if (!defaults.suppressed_tokens.empty()) json["suppress_tokens"] = defaults.suppressed_tokens;
  if (!defaults.bad_words.empty()) json["bad_words_ids"] = defaults.bad_words;
  return json;
}

}  // namespace

Json report_json(const Model& model, const MemoryPlan& plan, const BackendInfo& backend,
                 const std::string& fingerprint) {
  const ModelDescription& description = model.description;
  return {{"name", model.name},
          {"family", description.family->name},
          {"format", model.format},
          {"parameters", parameter_count(model)},
          {"stored_bytes", stored_weight_bytes(model)},
          {"bytes_by_type", bytes_by_type(model)},
          {"layers", description.layers},
          {"recurrent_layers", plan.shape.delta_layers.size()},
          {"hidden_size", description.hidden},
          {"vocabulary", description.vocabulary},
          {"trained_context", description.trained_context},
          {"tied_embeddings", description.tied_embeddings},
          {"kind", model.pooling.summary()},
          {"labels", model.pooling.labels},
          {"draft_head", description.draft.has_value()},
          {"images", model.tower != nullptr},
          {"generation", generation_json(model.generation)},
          {"decode_step_bytes", decode_step_bytes(model, plan.shape.kv_type, 1, 0)},
          {"device", backend.name},
          {"fingerprint", fingerprint},
          {"memory",
           {{"context", plan.context},
            {"max_sequences", plan.max_sequences},
            {"cache_tokens", int64_t{plan.capacity.pages} * kPageTokens},
            {"recurrent_states", plan.capacity.slots},
            {"bytes_per_token", plan.page_bytes / kPageTokens},
            {"bytes_per_recurrent_state", plan.slot_bytes},
            {"weight_bytes", plan.weight_bytes},
            {"working_bytes", plan.working_bytes},
            {"cache_bytes", plan.cache_bytes()},
            {"total_bytes", plan.total_bytes()},
            {"free_bytes", plan.free_bytes}}}};
}

std::string report_text(const Model& model) {
  const ModelDescription& description = model.description;
  std::string text;
  const auto line = [&](std::string_view label, const std::string& value) {
    text += fmt::format("{:<13}{}\n", label, escape_controls(value));
  };
  line("Model", fmt::format("{} ({}; {})", model.name, description.family->name, model.format));
  const auto parameters = static_cast<double>(parameter_count(model));
  const auto stored = stored_weight_bytes(model);
  const bool in_millions = parameters < 999.5e6;
  line("Parameters", fmt::format("{:.3g} {}, stored in {} ({:.2f} bits each)", parameters / (in_millions ? 1e6 : 1e9),
                                 in_millions ? "million" : "billion", format_bytes(stored),
                                 8 * static_cast<double>(stored) / parameters));
  std::vector<std::string> types;
  for (const auto& [type, bytes] : bytes_by_type(model))
    types.push_back(fmt::format("{} {}", type, format_bytes(bytes)));
  line("Matrices", join(types, ", "));
  line("Layers", fmt::format("{} of width {}{}", description.layers, description.hidden,
                             description.draft ? ", and an MTP head" : ""));
  for (const auto& [place, summaries] : make_blueprint(description, false).summaries) {
    for (const auto& [summary, layers] : summaries) line("", fmt::format("{} x {}", layers, summary));
  }
  line("Vocabulary", fmt::format("{}{}", description.vocabulary,
                                 description.tied_embeddings && model.pooling.generates() ? ", tied to the head" : ""));
  if (!model.pooling.generates()) line("Head", fmt::format("none for tokens: {}", model.pooling.summary()));
  if (const Tower* tower = model.tower.get()) {
    line("Images", fmt::format("{} tower of {} layers, {:.3g} million parameters", tower->kind->name,
                               tower->shape.layers, static_cast<double>(parameter_count(*tower)) / 1e6));
  }
  line("Trained for", fmt::format("{} tokens of context", description.trained_context));
  std::vector<std::string> defaults;
  const Json generation = generation_json(model.generation);
  for (const auto& [key, value] : generation.items()) {
    if (!value.empty()) defaults.push_back(fmt::format("{} {}", key, dump_json(value)));
  }
  if (!defaults.empty()) line("Defaults", join(defaults, ", "));
  return text;
}

}  // namespace lockstep
