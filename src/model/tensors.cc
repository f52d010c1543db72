#include "model/tensors.h"

#include <algorithm>
#include <array>
#include <string_view>

#include "model/families/family.h"

namespace lockstep {
namespace {

struct Names {
  Role role;
  std::string_view safetensors;
  std::string_view gguf;  // empty where the family decides
};

constexpr std::array kNames = std::to_array<Names>({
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
    {Role::kFeedForwardNorm, "post_attention_layernorm.weight", ""},
    {Role::kGate, "mlp.gate_proj.weight", "ffn_gate.weight"},
    {Role::kUp, "mlp.up_proj.weight", "ffn_up.weight"},
    {Role::kDown, "mlp.down_proj.weight", "ffn_down.weight"},
    {Role::kRouter, "mlp.gate.weight", "ffn_gate_inp.weight"},
    {Role::kExpertGate, "gate_proj.weight", "ffn_gate_exps.weight"},
    {Role::kExpertUp, "up_proj.weight", "ffn_up_exps.weight"},
    {Role::kExpertDown, "down_proj.weight", "ffn_down_exps.weight"},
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
});

const Names& names_of(Role role) {
  return *std::find_if(kNames.begin(), kNames.end(), [&](const Names& names) { return names.role == role; });
}

class SpecList {
 public:
  explicit SpecList(const ModelDescription& model) : model_(model), hidden_(model.hidden) {}

  std::vector<TensorSpec> list() && {
    matrix(Role::kEmbedding, model_.vocabulary, hidden_);
    if (!model_.tied_embeddings) matrix(Role::kHead, model_.vocabulary, hidden_);
    vector(Role::kFinalNorm, hidden_);
    for (layer_ = 0; layer_ < model_.layer_count(true); ++layer_) {
      add_layer(model_.layer(layer_));
      if (layer_ == model_.draft_index()) add_draft_head();
    }
    return std::move(specs_);
  }

 private:
  void matrix(Role role, int rows, int cols, int copies = 1) {
    for (int expert = 0; expert < copies; ++expert) specs_.push_back({{role, layer_, expert}, rows, cols, true});
  }
  void vector(Role role, int rows, int cols = 1) { specs_.push_back({{role, layer_}, rows, cols}); }

  void add_layer(const LayerDescription& layer) {
    vector(Role::kMixerNorm, hidden_);
    std::visit([&](const auto& shape) { add_mixer(layer, shape); }, layer.mixer);
    vector(Role::kFeedForwardNorm, hidden_);
    if (!layer.experts) return add_gated({Role::kGate, Role::kUp, Role::kDown}, layer.feed_forward_width, 1);
    const ExpertShape& shape = *layer.experts;
    matrix(Role::kRouter, shape.experts, hidden_);
    add_gated({Role::kExpertGate, Role::kExpertUp, Role::kExpertDown}, shape.width, shape.experts);
    if (shape.shared_width == 0) return;
    matrix(Role::kSharedRouter, 1, hidden_);
    add_gated({Role::kSharedGate, Role::kSharedUp, Role::kSharedDown}, shape.shared_width, 1);
  }

  void add_mixer(const LayerDescription& layer, const AttentionShape& shape) {
    const int kv_width = shape.kv_heads * shape.head_size;
    matrix(Role::kQuery, shape.query_width(), hidden_);
    matrix(Role::kKey, kv_width, hidden_);
    matrix(Role::kValue, kv_width, hidden_);
    matrix(Role::kAttentionOutput, hidden_, shape.output_width());
    if (layer.input_bias) {
      vector(Role::kQueryBias, shape.query_width());
      vector(Role::kKeyBias, kv_width);
      vector(Role::kValueBias, kv_width);
    }
    if (layer.output_bias) vector(Role::kOutputBias, hidden_);
    if (layer.query_key_norms) {
      vector(Role::kQueryNorm, shape.head_size);
      vector(Role::kKeyNorm, shape.head_size);
    }
  }

  void add_mixer(const LayerDescription& /*layer*/, const DeltaShape& shape) {
    matrix(Role::kDeltaInput, shape.conv_width(), hidden_);
    matrix(Role::kDeltaGate, shape.output_width(), hidden_);
    matrix(Role::kDeltaDecay, shape.value_heads, hidden_);
    matrix(Role::kDeltaBeta, shape.value_heads, hidden_);
    matrix(Role::kDeltaOutput, hidden_, shape.output_width());
    vector(Role::kConv, shape.conv_width(), kConvTaps);
    vector(Role::kDecayRate, shape.value_heads);
    vector(Role::kDecayBias, shape.value_heads);
    vector(Role::kDeltaNorm, shape.head_size);
  }

  void add_gated(std::array<Role, 3> gate_up_down, int width, int copies) {
    matrix(gate_up_down[0], width, hidden_, copies);
    matrix(gate_up_down[1], width, hidden_, copies);
    matrix(gate_up_down[2], hidden_, width, copies);
  }

  void add_draft_head() {
    vector(Role::kDraftEmbeddingNorm, hidden_);
    vector(Role::kDraftHiddenNorm, hidden_);
    matrix(Role::kDraftJoin, hidden_, 2 * hidden_);
    vector(Role::kDraftFinalNorm, hidden_);
    if (model_.draft_has_embedding) matrix(Role::kDraftEmbedding, model_.vocabulary, hidden_);
    if (model_.draft_has_head) matrix(Role::kDraftHead, model_.vocabulary, hidden_);
  }

  const ModelDescription& model_;
  int hidden_;
  int layer_ = kNoLayer;
  std::vector<TensorSpec> specs_;
};

}  // namespace

std::vector<TensorSpec> tensor_specs(const ModelDescription& description) { return SpecList(description).list(); }

bool is_routed_expert(Role role) {
  return role == Role::kExpertGate || role == Role::kExpertUp || role == Role::kExpertDown;
}

bool is_zero_centred(const ModelDescription& description, Role role) {
  const bool is_norm = names_of(role).safetensors.find("norm") != std::string_view::npos;
  return description.family->zero_centred_norms && is_norm && role != Role::kDeltaNorm;
}

std::string safetensors_name(const ModelDescription& description, const TensorKey& key) {
  const std::string_view name = names_of(key.role).safetensors;
  if (key.layer == kNoLayer || name.starts_with("mtp.")) return std::string(name);
  const std::string layer =
      key.layer == description.draft_index() ? "mtp.layers.0" : fmt::format("model.layers.{}", key.layer);
  if (is_routed_expert(key.role)) return fmt::format("{}.mlp.experts.{}.{}", layer, key.expert, name);
  return fmt::format("{}.{}", layer, name);
}

std::string gguf_name(const ModelDescription& description, const TensorKey& key) {
  const std::string_view name = names_of(key.role).gguf;
  if (name.empty()) return fmt::format("blk.{}.{}.weight", key.layer, description.family->gguf_feed_forward_norm);
  return key.layer == kNoLayer ? std::string(name) : fmt::format("blk.{}.{}", key.layer, name);
}

}  // namespace lockstep
