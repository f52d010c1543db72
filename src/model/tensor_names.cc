#include "model/tensor_names.h"

#include <algorithm>
#include <array>
#include <span>

#include "model/families/family.h"

namespace lockstep {
namespace {

constexpr std::array kUsualNames = std::to_array<TensorName>({
    {Role::kEmbedding, "model.embed_tokens.weight", "token_embd.weight"},
    {Role::kHead, "lm_head.weight", "output.weight"},
    {Role::kFinalNorm, "model.norm.weight", "output_norm.weight"},
    {Role::kMixerNorm, "input_layernorm.weight", "attn_norm.weight"},
    {Role::kQuery, "self_attn.q_proj.weight", "attn_q.weight"},
    {Role::kKey, "self_attn.k_proj.weight", "attn_k.weight"},
    {Role::kValue, "self_attn.v_proj.weight", "attn_v.weight"},
    {Role::kAttentionOutput, "self_attn.o_proj.weight", "attn_output.weight"},
    {Role::kQueryBias, "self_attn.q_proj.bias", "attn_q.bias"},
    {Role::kKeyBias, "self_attn.k_proj.bias", "attn_k.bias"},
    {Role::kValueBias, "self_attn.v_proj.bias", "attn_v.bias"},
    {Role::kOutputBias, "self_attn.o_proj.bias", "attn_output.bias"},
    {Role::kQueryNorm, "self_attn.q_norm.weight", "attn_q_norm.weight"},
    {Role::kKeyNorm, "self_attn.k_norm.weight", "attn_k_norm.weight"},
    {Role::kDeltaInput, "linear_attn.in_proj_qkv.weight", "attn_qkv.weight"},
    {Role::kDeltaGate, "linear_attn.in_proj_z.weight", "attn_gate.weight"},
    {Role::kDeltaDecay, "linear_attn.in_proj_a.weight", "ssm_alpha.weight"},
    {Role::kDeltaBeta, "linear_attn.in_proj_b.weight", "ssm_beta.weight"},
    {Role::kDeltaOutput, "linear_attn.out_proj.weight", "ssm_out.weight"},
    {Role::kConv, "linear_attn.conv1d.weight", "ssm_conv1d.weight"},
    {Role::kDecayRate, "linear_attn.A_log", "ssm_a"},
    {Role::kDecayBias, "linear_attn.dt_bias", "ssm_dt.bias"},
    {Role::kDeltaNorm, "linear_attn.norm.weight", "ssm_norm.weight"},
    {Role::kFeedForwardNorm, "post_attention_layernorm.weight", "ffn_norm.weight"},
    {Role::kGate, "mlp.gate_proj.weight", "ffn_gate.weight"},
    {Role::kUp, "mlp.up_proj.weight", "ffn_up.weight"},
    {Role::kDown, "mlp.down_proj.weight", "ffn_down.weight"},
    {Role::kRouter, "mlp.gate.weight", "ffn_gate_inp.weight"},
    {Role::kExpertGate, "mlp.experts.{}.gate_proj.weight", "ffn_gate_exps.weight"},
    {Role::kExpertUp, "mlp.experts.{}.up_proj.weight", "ffn_up_exps.weight"},
    {Role::kExpertDown, "mlp.experts.{}.down_proj.weight", "ffn_down_exps.weight"},
    {Role::kSharedRouter, "mlp.shared_expert_gate.weight", "ffn_gate_inp_shexp.weight"},
    {Role::kSharedGate, "mlp.shared_expert.gate_proj.weight", "ffn_gate_shexp.weight"},
    {Role::kSharedUp, "mlp.shared_expert.up_proj.weight", "ffn_up_shexp.weight"},
    {Role::kSharedDown, "mlp.shared_expert.down_proj.weight", "ffn_down_shexp.weight"},
    {Role::kDraftEmbeddingNorm, "mtp.pre_fc_norm_embedding.weight", "nextn.enorm.weight"},
    {Role::kDraftHiddenNorm, "mtp.pre_fc_norm_hidden.weight", "nextn.hnorm.weight"},
    {Role::kDraftJoin, "mtp.fc.weight", "nextn.eh_proj.weight"},
    {Role::kDraftFinalNorm, "mtp.norm.weight", "nextn.shared_head_norm.weight"},
    {Role::kDraftEmbedding, "mtp.embed_tokens.weight", "nextn.embed_tokens.weight"},
    {Role::kDraftHead, "mtp.lm_head.weight", "nextn.shared_head_head.weight"},
    {Role::kQueryConv, "self_attn.q_conv1d.weight", "ssm_conv1d_q.weight"},
    {Role::kKeyConv, "self_attn.k_conv1d.weight", "ssm_conv1d_k.weight"},
    {Role::kValueConv, "self_attn.v_conv1d.weight", "ssm_conv1d_v.weight"},
    {Role::kGateLow, "self_attn.g_a_proj.weight", "ssm_g_a.weight"},
    {Role::kGateWide, "self_attn.g_b_proj.weight", "ssm_g_b.weight"},
    {Role::kDecayLow, "self_attn.f_a_proj.weight", "ssm_f_a.weight"},
    {Role::kDecayWide, "self_attn.f_b_proj.weight", "ssm_f_b.weight"},
    {Role::kQueryLow, "self_attn.q_a_proj.weight", "attn_q_a.weight"},
    {Role::kQueryLowNorm, "self_attn.q_a_layernorm.weight", "attn_q_a_norm.weight"},
    {Role::kQueryWide, "self_attn.q_b_proj.weight", "attn_q_b.weight"},
    {Role::kLatent, "self_attn.kv_a_proj_with_mqa.weight", "attn_kv_a_mqa.weight"},
    {Role::kLatentNorm, "self_attn.kv_a_layernorm.weight", "attn_kv_a_norm.weight"},
    {Role::kLatentExpansion, "self_attn.kv_b_proj.weight"},
    {Role::kKeyAbsorption, "", "attn_k_b.weight"},
    {Role::kValueExpansion, "", "attn_v_b.weight"},
    {Role::kSelectionBias, "mlp.gate.e_score_correction_bias", "exp_probs_b.bias"},
});

constexpr std::array kChannelDeltaNames = std::to_array<TensorName>({
    {Role::kDeltaBeta, "self_attn.b_proj.weight"},
    {Role::kDecayRate, "self_attn.A_log"},
    {Role::kDecayBias, "self_attn.dt_bias"},
    {Role::kDeltaNorm, "self_attn.o_norm.weight"},
});

bool is_channel_delta(const ModelDescription& description, int layer) {
  if (layer == kNoLayer || layer >= description.draft_index()) return false;
  const auto* delta = std::get_if<DeltaShape>(&description.layers[layer].mixer);
  return delta != nullptr && delta->has_channel_decay();
}

// From the most particular table that has any.
std::vector<std::string_view> spellings(const ModelDescription& description, const TensorKey& key,
                                        std::string_view TensorName::*format) {
  using Table = std::span<const TensorName>;
  const Table of_mixer = is_channel_delta(description, key.layer) ? Table(kChannelDeltaNames) : Table();
  for (const Table table : {description.family->names, of_mixer, Table(kUsualNames)}) {
    std::vector<std::string_view> found;
    for (const TensorName& name : table) {
      if (name.role == key.role && !(name.*format).empty()) found.push_back(name.*format);
    }
    if (!found.empty()) return found;
  }
  fail("{} has no name for tensors of role {}", description.family->name, static_cast<int>(key.role));
}

}  // namespace

std::vector<std::string> safetensors_names(const ModelDescription& description, const TensorKey& key) {
  const bool is_apart = key.layer == description.draft_index() && !description.family->draft_among_layers;
  const std::string layer = is_apart ? "mtp.layers.0." : fmt::format("model.layers.{}.", key.layer);
  std::vector<std::string> names;
  for (const std::string_view name : spellings(description, key, &TensorName::safetensors)) {
    const bool is_whole = key.layer == kNoLayer || name.starts_with("mtp.");
    names.push_back((is_whole ? "" : layer) + fmt::format(fmt::runtime(name), key.expert));
  }
  return names;
}

std::string gguf_name(const ModelDescription& description, const TensorKey& key) {
  const std::string_view name = spellings(description, key, &TensorName::gguf).front();
  return key.layer == kNoLayer ? std::string(name) : fmt::format("blk.{}.{}", key.layer, name);
}

std::vector<int64_t> stored_shape(const ModelDescription& description, const TensorSpec& spec, Layout layout) {
  const Role role = spec.key.role;
  const bool is_gguf = layout == Layout::kGguf;
  if (role == Role::kQueryConv || role == Role::kKeyConv || role == Role::kValueConv ||
      (role == Role::kConv && !is_gguf)) {
    return {spec.rows, 1, spec.cols};
  }
  if (role == Role::kDecayRate && description.family->decay_rate_in_4d) {
    return {1, 1, spec.rows, 1};
  }
  if (spec.groups > 1) return {spec.groups, spec.rows / spec.groups, spec.cols};
  if (spec.is_matrix || spec.cols > 1) return {spec.rows, spec.cols};
  return {spec.rows};
}

bool is_zero_centred(const ModelDescription& description, Role role) {
  if (!description.family->zero_centred_norms || role == Role::kDeltaNorm) return false;
  return spellings(description, {role}, &TensorName::safetensors).front().find("norm") != std::string_view::npos;
}

}  // namespace lockstep
