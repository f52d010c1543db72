// The keys that most families share: those of config.json, and GGUF's in both directions.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "model/family.h"
#include "model/files/gguf_keys.h"
#include "model/sublayers/attention.h"
#include "model/sublayers/moe.h"
#include "model/sublayers/residual.h"

namespace lockstep {

// A model that has no layers yet.
ModelDescription describe_stack(const Field& config);
// YaRN lengthens the model's trained context. `rotary_share` is the family's default share of a head.
Attention describe_attention(const Field& config, ModelDescription& model, double rotary_share = 1);
Mlp describe_mlp(const Field& config);
Moe describe_moe(const Field& config);
// Adds all the layers of a model that is attention and an MLP throughout.
void add_dense_layers(const Field& config, const Attention& attention, ModelDescription& model);

// A list with an entry for each layer; empty when absent.
std::vector<std::string> per_layer_texts(const Field& config, std::string_view key, const ModelDescription& model);
// For a family whose attention spans all tokens. `from_layer` is the first that a stated window would apply to.
void refuse_sliding_window(const Field& config, const ModelDescription& model, int from_layer = 0);
// The same where `layer_types`, or else `max_window_layers`, says which layers have one.
void refuse_sliding_layers(const Field& config, const ModelDescription& model);
void check_shared_heads(const Field& config, const AttentionShape& shape);
// Fails unless the layers' convolutions have the taps that the back ends run.
void check_conv_taps(const Field& config, int taps);

// For attention that is the same in every layer that has it.
void read_gguf_attention(GgufKeyReader& header);
void read_gguf_moe(GgufKeyReader& header);
void write_gguf_attention(const Attention& attention, GgufKeyWriter& header);
void write_gguf_indexer(const IndexerShape& indexer, GgufKeyWriter& header);
// Writes the keys of attention without a window, of MLPs and of experts. An architecture's name implies `activation`.
void write_gguf_layers(const ModelDescription& model, GgufKeyWriter& header, Activation activation);
inline void write_gguf_swiglu_layers(const ModelDescription& model, GgufKeyWriter& header) {
  write_gguf_layers(model, header, Activation::kSilu);
}

}  // namespace lockstep
