#include "session/peft_config.h"

#include <array>
#include <cmath>
#include <utility>

#include "base/strings.h"
#include "model/adapters/adapter.h"

namespace lockstep {
namespace {

// PEFT's defaults.
constexpr int kUsualRank = 8;
constexpr int kUsualAlpha = 8;
constexpr size_t kMaxPatterns = 4096;

constexpr std::array kRefused = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"use_dora", "DoRA"},
    {"lora_bias", "trained biases"},
    {"modules_to_save", "whole trained modules"},
    {"trainable_token_indices", "trained embeddings"},
    {"target_parameters", "updates to fused experts or other bare parameters"},
    {"layer_replication", "repeated layers"},
    {"alora_invocation_tokens", "activated LoRA"},
    {"use_qalora", "QA-LoRA"},
});

// The first line describes the adapter, and the second only its training. For the third, its tensors speak.
constexpr std::string_view kWithoutEffect =
    "task_type auto_mapping peft_version base_model_name_or_path revision inference_mode runtime_config "
    "lora_dropout megatron_config megatron_core qalora_group_size eva_config fan_in_fan_out ensure_weight_tying "
    "target_modules exclude_modules layers_to_transform layers_pattern";
constexpr std::string_view kRead =
    "peft_type r lora_alpha use_rslora rank_pattern alpha_pattern bias init_lora_weights";

void refuse_variants(const Field& config) {
  constexpr std::string_view kRemedy = "which cannot be applied as an adapter; merge it into the model instead";
  if (const Field type = config["peft_type"]; type.string_or("LORA") != "LORA") {
    type.refuse("is {}, but only LORA adapters can be applied", type.dump());
  }
  for (const auto& [key, what] : kRefused) {
    if (config[key].is_set()) config[key].refuse("asks for {}, {}", what, kRemedy);
  }
  if (config["bias"].string_or("none") != "none") config["bias"].refuse("asks for trained biases, {}", kRemedy);
  // PiSSA, OLoRA, LoftQ and the like move a part of the base weights into the adapter.
  const Field start = config["init_lora_weights"];
  if (start && !start.is_among(R"([true, false, "gaussian", "eva", "orthogonal"])")) {
    start.refuse("is {}, which changes the base weights too; convert the adapter to plain LoRA", start.dump());
  }
  // PEFT adds variants with each release, and saves the unused ones as null or false.
  for (const auto& [key, value] : config.members()) {
    if (value.is_set() && !is_listed(key, kRead) && !is_listed(key, kWithoutEffect)) {
      value.refuse("is not a supported setting; if it has no effect on the results, remove it from the file");
    }
  }
}

double read_rank(const Field& field) { return field.count(kMaxAdapterRank, kUsualRank); }
double read_alpha(const Field& field) { return field.real(kUsualAlpha); }

}  // namespace

PeftConfig::PeftConfig(const std::filesystem::path& path) {
  const Field config = Field::read(path);
  refuse_variants(config);
  rank_ = read_rank(config["r"]);
  alpha_ = read_alpha(config["lora_alpha"]);
  is_rank_stabilized_ = config["use_rslora"].boolean_or(false);
  ranks_ = read_overrides(config["rank_pattern"], read_rank);
  alphas_ = read_overrides(config["alpha_pattern"], read_alpha);
}

// A key is a regular expression for the end of a module's name, from after a dot.
std::vector<PeftConfig::Override> PeftConfig::read_overrides(const Field& patterns, double (*read)(const Field&)) {
  std::vector<Override> overrides;
  for (const auto& [pattern, field] : patterns.members(kMaxPatterns)) {
    const double value = read(field);
    try {
      overrides.push_back({Regex(fmt::format(R"(^(?:.*\.)?(?:{})$)", pattern)), value});
    } catch (const Error&) {
      field.refuse("does not have a valid regular expression as its key");
    }
  }
  return overrides;
}

double PeftConfig::value_for(std::string_view module, const std::vector<Override>& overrides, double usual) {
  for (const Override& one : overrides) {
    if (size_t position = 0; one.modules.find_next(module, position)) return one.value;
  }
  return usual;
}

float PeftConfig::scale(std::string_view module) const {
  const double own_rank = rank(module);
  return static_cast<float>(value_for(module, alphas_, alpha_) /
                            (is_rank_stabilized_ ? std::sqrt(own_rank) : own_rank));
}

}  // namespace lockstep
