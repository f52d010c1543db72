#pragma once

#include <string_view>

#include "model/config.h"
#include "model/description.h"

namespace lockstep {

// What sets one architecture apart. Everything else about it is in the description that it fills.
struct Family {
  std::string_view name;
  std::string_view model_type;          // in config.json, less any "_text"
  std::string_view transformers_class;  // of the text model
  std::string_view gguf_architecture;
  ModelDescription (*describe)(const Config& config);
  bool zero_centred_norms = false;  // safetensors hold w where the norm multiplies by 1 + w
  bool gguf_pairs_adjacent = false;
  std::string_view gguf_feed_forward_norm = "ffn_norm";
};

extern const Family kLlama;
extern const Family kQwen2;
extern const Family kQwen3;
extern const Family kQwen3Moe;
extern const Family kQwen35;
extern const Family kQwen35Moe;

// `source` is the file's name, for the Error about an unknown architecture.
const Family& gguf_family(std::string_view architecture, std::string_view source);

// In the safetensors layout, and with whichever optional parts the config promises.
ModelDescription describe_model(const Config& config);

// Limits on what a file may claim. They keep every width within an int.
inline constexpr int kMaxLayers = 512;
inline constexpr int kMaxHeads = 1024;
inline constexpr int kMaxHeadSize = 1024;
inline constexpr int kMaxExperts = 1024;
inline constexpr int kMaxWidth = 1 << 20;
inline constexpr int kMaxVocabulary = 1 << 22;
inline constexpr int kMaxContext = 1 << 24;

// For the families: identical attention layers from the keys that all configs share, with no feed-forward yet.
ModelDescription describe_attention_stack(const Config& config, double rotary_share = 1);
void add_plain_feed_forwards(const Config& config, ModelDescription& description);
ExpertShape describe_experts(const Config& config);

}  // namespace lockstep
