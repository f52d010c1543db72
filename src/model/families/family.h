#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/field.h"
#include "model/description.h"
#include "model/tensor_names.h"

namespace lockstep {

// What sets one architecture apart. Everything else about it is in the description that it fills.
struct Family {
  std::string_view name;
  std::string_view model_type;          // in config.json, less any "_text"
  std::string_view transformers_class;  // of the text model
  std::string_view gguf_architecture;   // empty when GGUF files are not read or written
  ModelDescription (*describe)(const Field& config);
  bool zero_centred_norms = false;  // safetensors hold w where the norm multiplies by 1 + w
  bool gguf_pairs_adjacent = false;
  bool draft_among_layers = false;  // safetensors number the MTP head after the trunk's layers
  bool decay_rate_in_4d = false;
  bool has_windows = false;
  std::span<const TensorName> names;  // where they are not the usual ones; a role may have several
};

extern const Family kLlama;
extern const Family kQwen2;
extern const Family kQwen3;
extern const Family kQwen3Moe;
extern const Family kQwen35;
extern const Family kQwen35Moe;
extern const Family kGemma4;
extern const Family kKimiLinear;
extern const Family kGlm5Next;

// `source` is the file's name, for the Error about an unknown architecture.
const Family& gguf_family(std::string_view architecture, std::string_view source);

const Family& config_family(const Field& config);

// In the safetensors layout, and with whichever optional parts the config promises. Keys that the family neither reads
// nor ignores are left for the caller to refuse.
ModelDescription describe_model(const Field& config);

// Limits on what a file may claim. They keep every width within an int.
inline constexpr int kMaxLayers = 512;
inline constexpr int kMaxHeads = 1024;
inline constexpr int kMaxHeadSize = 1024;
inline constexpr int kMaxExperts = 1024;
inline constexpr int kMaxWidth = 1 << 20;
inline constexpr int kMaxVocabulary = 1 << 22;
inline constexpr int kMaxContext = 1 << 24;

// For the families, from the keys that all configs share: a model with empty layers.
ModelDescription describe_stack(const Field& config);
// The same with identical attention layers, and no feed-forward yet.
ModelDescription describe_attention_stack(const Field& config, double rotary_share = 1);
// A list with an entry for each layer; empty when absent.
std::vector<std::string> per_layer_texts(const Field& config, std::string_view key,
                                         const ModelDescription& description);
// In the layers without experts.
void add_plain_feed_forwards(const Field& config, ModelDescription& description);
ExpertShape describe_experts(const Field& config);
// For a family whose attention spans all tokens. `from_layer` is the first that a stated window would apply to.
void refuse_sliding_window(const Field& config, const ModelDescription& description, int from_layer = 0);
// The same where `layer_types`, or else `max_window_layers`, says which layers have one.
void refuse_sliding_layers(const Field& config, const ModelDescription& description);
void check_shared_heads(const Field& config, const AttentionShape& shape);
// Fails unless the layers' convolutions have the taps that the back ends run.
void check_conv_taps(const Field& config, int taps);

}  // namespace lockstep
