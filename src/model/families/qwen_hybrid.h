// What Qwen3-Next, Qwen3.5 and Qwen4 share: mostly Gated DeltaNet, with gated attention every few layers and in the
// MTP head, and norms that are saved less one.
#pragma once

#include <array>
#include <string_view>
#include <vector>

#include "model/families/common.h"
#include "model/sublayers/delta_rule.h"

namespace lockstep {

inline constexpr std::array kQwenHybridNames = std::to_array<TensorName>({
    {"ffn_norm.weight", "", "post_attention_norm.weight"},
    {"nextn.enorm.weight", "/mtp.pre_fc_norm_embedding.weight"},
    {"nextn.hnorm.weight", "/mtp.pre_fc_norm_hidden.weight"},
    {"nextn.eh_proj.weight", "/mtp.fc.weight"},
    {"nextn.shared_head_norm.weight", "/mtp.norm.weight"},
});
inline constexpr const char* kQwenDraftPrefix = "mtp.layers.0.";

void centre_norms(TensorSpec& spec);

Attention describe_gated_attention(const Field& config, ModelDescription& model);
// The caller reads the type of its output gate.
DeltaRule describe_gated_deltanet(const Field& config);
Moe describe_moe_with_shared_expert(const Field& config);
// For each layer of the trunk, whether it has attention. `layer_types` may call that by `other_name` too.
std::vector<bool> attending_layers(const Field& config, const ModelDescription& model,
                                   std::string_view other_name = "full_attention");
// With a plain residual. `draft_layers` is the default of "mtp_num_hidden_layers".
ModelDescription describe_qwen_hybrid(const Field& config, const DeltaRule& delta_rule, const AnyBranch& mlp,
                                      int draft_layers = 0);

void read_qwen_hybrid(GgufKeyReader& header);
void read_qwen_hybrid_moe(GgufKeyReader& header);
void write_qwen_hybrid(const ModelDescription& model, GgufKeyWriter& header);
// M-RoPE deals the frequencies to three axes in turn. For text it makes no difference.
void write_rope_sections(const AttentionShape& shape, GgufKeyWriter& header);

}  // namespace lockstep
