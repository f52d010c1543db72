#include "model/files/gguf_keys.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "formats/untrusted.h"
#include "model/files/generation_settings.h"

namespace lockstep {
namespace {

constexpr std::array kHarmlessPrefixes = {
    // These have readers of their own, as has `general.sampling.*`; the rest of `general.*` only describes the model.
    "tokenizer.", "split.", "general.",
    // How the file was made.
    "quantize.", "training.", "imatrix.", "mradermacher.", "nicoboss.", "unsloth."};

// After the architecture.
constexpr std::array kHarmlessKeys = {
    // The tensors' shapes say these again.
    "vocab_size", "attention.value_length", "attention.value_length_swa", "ssm.inner_size",
    "expert_feed_forward_length", "expert_shared_feed_forward_length",
    // For text, the positions along M-RoPE's three axes are equal.
    "rope.dimension_sections",
    // Notes, and a setting of LayerNorm, which these architectures do not have.
    "rope.scaling.finetuned", "tensor_data_layout", "attention.layer_norm_epsilon"};

// With this value, a key that the family does not read says what the family does anyway.
constexpr std::array kNeutralValues = std::to_array<std::pair<std::string_view, double>>({
    {"attention.causal", 1},
    {"attention.clamp_kqv", 0},
    {"attention.max_alibi_bias", 0},
    {"attention.recurrent_layers", 0},
    {"attention.shared_kv_layers", 0},
    {"attention.sliding_window", 0},
    {"attn_logit_softcapping", 0},
    {"final_logit_softcapping", 0},
    {"embedding_length_per_layer_input", 0},
    {"leading_dense_block_count", 0},
    {"expert_count", 0},
    {"expert_used_count", 0},
    {"expert_shared_count", 0},
    {"expert_group_count", 0},
    {"expert_group_count", 1},
    {"expert_group_used_count", 0},
    {"expert_group_used_count", 1},
    {"expert_gating_func", 1},  // softmax
    {"expert_weights_norm", 1},
    {"expert_weights_scale", 0},  // unset
    {"expert_weights_scale", 1},
    {"rope.scaling.attn_factor", 1},
    {"rope.scaling.yarn_ext_factor", 1},
    {"rope.scaling.yarn_log_multiplier", 0},
});

constexpr std::array kRopeKeys = std::to_array<std::pair<const char*, const char*>>({
    {"rope.freq_base", "rope_theta"},
    {"rope.scale_linear", "factor"},
    {"rope.scaling.factor", "factor"},
    {"rope.scaling.original_context_length", "original_max_position_embeddings"},
    {"rope.scaling.yarn_beta_fast", "beta_fast"},
    {"rope.scaling.yarn_beta_slow", "beta_slow"},
});

bool is_harmless(std::string_view key, const GgufValue& value) {
  if (std::ranges::find(kHarmlessKeys, key) != kHarmlessKeys.end()) return true;
  return std::ranges::any_of(kNeutralValues, [&](const auto& neutral) {
    const auto is_neutral = [&](auto number) { return static_cast<double>(number) == neutral.second; };
    return key == neutral.first && value.strings.empty() && std::ranges::all_of(value.integers, is_neutral) &&
           std::ranges::all_of(value.reals, is_neutral);
  });
}

}  // namespace

GgufKeyReader::GgufKeyReader(const GgufMetadata& header, std::string_view architecture, std::string source)
    : metadata(header), prefix_(std::string(architecture) + "."), source_(std::move(source)) {
  if (const std::string type = metadata.find_string("general.type").value_or("model"); type != "model") {
    fail("{}: general.type is {}, so the file is not a whole model", source_, quote(type));
  }
  if (!metadata.find_bool(name("attention.causal")).value_or(true)) {
    fail("{}: {} is false, but attention must be causal", source_, name("attention.causal"));
  }
  if (metadata.contains("prism.hadamard.version")) {
    fail("{}: weights with a Hadamard rotation (prism.hadamard.version) are not supported", source_);
  }
}

void GgufKeyReader::pass_integer(std::string_view key, const char* config_key, bool is_required) {
  // Some writers give a value per layer, with 0 for the layers that it does not concern.
  std::optional<int64_t> found;
  for (const int64_t value : metadata.integers(use(key))) {
    if (value != 0 && found.value_or(0) != 0 && value != found)
      fail("{}: {} differs between layers", source_, name(key));
    if (found.value_or(0) == 0) found = value;
  }
  if (found) config[config_key] = *found;
  if (!found && is_required) fail("{}: the key {} is missing", source_, name(key));
}

Json GgufKeyReader::rope(double head_size) {
  Json rope = Json::object();
  for (const auto& [key, config_key] : kRopeKeys) {
    if (const auto value = real(key); value.value_or(0) != 0) rope[config_key] = *value;
  }
  // As in llama.cpp, a factor without a type is linear, and a type without a factor scales nothing.
  const std::string type = metadata.find_string(use("rope.scaling.type")).value_or("linear");
  const bool is_plain = type == "none" || (type == "linear" && !rope.contains("factor"));
  rope["rope_type"] = is_plain ? "default" : type;
  if (is_plain) rope.erase("factor");
  if (type == "yarn") {
    rope["attention_factor"] = yarn_scale(default_yarn_scale(rope.value("factor", 1.0F)));
    rope["truncate"] = metadata.find_bool(use("rope.scaling.yarn_truncate")).value_or(true);
  }
  if (const auto rotary = real("rope.dimension_count")) rope["partial_rotary_factor"] = *rotary / head_size;
  return rope;
}

// Our files give the whole scale as "yarn_attn_factor". llama.cpp does not read that key, and its converter fills it
// from either of two config keys: "attention_factor", which is the whole scale, or "attn_factor", which transformers
// ignores. The latter is set to cancel YaRN's own scale, so that value can be told; most others cannot.
double GgufKeyReader::yarn_scale(float usual) {
  const auto stated = real("rope.scaling.yarn_attn_factor");
  const double multiplier = real("rope.scaling.attn_factor").value_or(1);
  // llama.cpp's converter always writes the first of these keys. We never do, and always write the others.
  const bool is_ours = !metadata.contains("general.type") && metadata.contains(name("rope.scaling.yarn_beta_fast")) &&
                       metadata.contains(name("rope.scaling.yarn_beta_slow"));
  if (stated && is_ours) return *stated;
  const auto is_near = [](double a, double b) { return std::abs(a / b - 1) < 2e-3; };
  if (stated && !is_near(*stated, usual) && !is_near(*stated, 1 / usual)) {
    fail(
        "{}: {} is {:.4}, and the file does not say whether that is the model's \"attention_factor\", which counts, "
        "or its \"attn_factor\", which does not; use the model's folder, or convert it with `lockstep quantize`",
        source_, name("rope.scaling.yarn_attn_factor"), *stated);
  }
  return usual * multiplier;
}

void GgufKeyReader::refuse(std::string_view key, std::string_view problem) const {
  fail("{}: {} {}", source_, name(key), problem);
}

void GgufKeyReader::refuse_unused_keys() const {
  for (const auto& [key, value] : metadata.entries()) {
    const auto starts_key = [&key = key](const char* prefix) { return key.starts_with(prefix); };
    if (used_.contains(key) || key == kGgufGenerationKey || std::ranges::any_of(kHarmlessPrefixes, starts_key))
      continue;
    if (key.starts_with(prefix_) && is_harmless(std::string_view(key).substr(prefix_.size()), value)) continue;
    fail("{}: the key {} is not supported; if it has no effect on the results, remove it with gguf-new-metadata",
         source_, quote(key));
  }
}

void GgufKeyWriter::rope(const RopeDescription& rope, const AttentionShape& shape) {
  integer("rope.dimension_count", shape.rotary_size);
  real("rope.freq_base", rope.base);
  if (!rope.yarn && rope.linear_factor == 1) return;
  metadata.set_string(name("rope.scaling.type"), rope.yarn ? "yarn" : "linear");
  real("rope.scaling.factor", rope.yarn ? rope.yarn->factor : rope.linear_factor);
  if (!rope.yarn) return;
  integer("rope.scaling.original_context_length", rope.yarn->original_context);
  real("rope.scaling.yarn_beta_fast", rope.yarn->fast_turns);
  real("rope.scaling.yarn_beta_slow", rope.yarn->slow_turns);
  if (!rope.yarn->truncates) metadata.set_bool(name("rope.scaling.yarn_truncate"), false);
  if (const float usual = default_yarn_scale(rope.yarn->factor); shape.rotary_scale != usual) {
    // We read the first. llama.cpp reads only the second, which multiplies YaRN's own scale.
    real("rope.scaling.yarn_attn_factor", shape.rotary_scale);
    real("rope.scaling.attn_factor", shape.rotary_scale / usual);
  }
}

void GgufKeyWriter::refuse(std::string_view setting) {
  fail("GGUF cannot hold this model's \"{}\", so the file would give other results", setting);
}

}  // namespace lockstep
