#include "model/files/gguf_keys.h"

#include <algorithm>
#include <array>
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
    // Blocks that only draft.
    "nextn_predict_layers",
    // For text, the positions along M-RoPE's three axes are equal.
    "rope.dimension_sections",
    // Notes, and a setting of LayerNorm, which these architectures do not have.
    "rope.scaling.finetuned", "tensor_data_layout", "attention.layer_norm_epsilon"};

// With this value, a key that the family does not read says what the family does anyway.
constexpr std::array kNeutralValues = std::to_array<std::pair<std::string_view, double>>({
    {"attention.causal", 1},
    {"pooling_type", 0},
    {"attention.clamp_kqv", 0},
    {"attention.max_alibi_bias", 0},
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

bool is_harmless(std::string_view key, const GgufValue& value) {
  if (std::ranges::find(kHarmlessKeys, key) != kHarmlessKeys.end()) return true;
  return std::ranges::any_of(kNeutralValues, [&](const auto& neutral) {
    const auto is_neutral = [&](auto number) { return static_cast<double>(number) == neutral.second; };
    return key == neutral.first && value.strings.empty() && std::ranges::all_of(value.integers, is_neutral) &&
           std::ranges::all_of(value.reals, is_neutral);
  });
}

}  // namespace

GgufKeys::GgufKeys(const GgufMetadata& metadata, std::string_view architecture, std::string source)
    : metadata_(metadata), prefix_(std::string(architecture) + "."), source_(std::move(source)) {}

std::string GgufKeys::pass(std::string_view key, std::string_view config_key) {
  return config_keys_.emplace(name(key), config_key).first->first;
}

void GgufKeys::refuse_other_kinds_of_model() const {
  if (const std::string type = metadata_.find_string("general.type").value_or("model"); type != "model") {
    fail("{}: general.type is {}, so the file is not a whole model", source_, quote(type));
  }
  if (metadata_.find_integer(name("pooling_type")).value_or(0) != 0) {
    fail("{}: {} makes this an embedding or reranking model, which is not supported", source_, name("pooling_type"));
  }
  if (!metadata_.find_bool(name("attention.causal")).value_or(true)) {
    fail("{}: {} is false, but attention must be causal", source_, name("attention.causal"));
  }
  if (metadata_.contains("prism.hadamard.version")) {
    fail("{}: weights with a Hadamard rotation (prism.hadamard.version) are not supported", source_);
  }
}

void GgufKeys::refuse_unknown_keys(const Field& config) const {
  for (const auto& [key, value] : metadata_.entries()) {
    const auto starts_key = [&key = key](const char* prefix) { return key.starts_with(prefix); };
    if (key == kGgufGenerationKey || std::ranges::any_of(kHarmlessPrefixes, starts_key)) continue;
    const auto used = config_keys_.find(key);
    if (used != config_keys_.end() && (used->second.empty() || config[used->second].is_known())) continue;
    if (key.starts_with(prefix_) && is_harmless(std::string_view(key).substr(prefix_.size()), value)) continue;
    fail("{}: the key {} is not supported; if it has no effect on the results, remove it with gguf-new-metadata",
         source_, quote(key));
  }
}

}  // namespace lockstep
