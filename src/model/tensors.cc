#include "model/tensors.h"

#include <array>

namespace lockstep {
namespace {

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
    if (layer.feed_forward_width > 0) add_gated({Role::kGate, Role::kUp, Role::kDown}, layer.feed_forward_width, 1);
    if (layer.experts) add_experts(*layer.experts);
    if (layer.experts && layer.feed_forward_width > 0) {
      for (const Role norm : {Role::kPlainBranchNorm, Role::kExpertBranchNorm, Role::kExpertNorm, Role::kRouterNorm}) {
        vector(norm, hidden_);
      }
    }
    if (layer.residual == Residual::kNormed) {
      vector(Role::kMixerBranchNorm, hidden_);
      vector(Role::kFeedForwardBranchNorm, hidden_);
      vector(Role::kLayerScale, 1);
    } else if (layer.residual == Residual::kMixed) {
      add_mixing(Role::kMixerMixing, Role::kMixerMixingBase, Role::kMixerMixingScales);
      add_mixing(Role::kFeedForwardMixing, Role::kFeedForwardMixingBase, Role::kFeedForwardMixingScales);
    }
  }

  void add_experts(const ExpertShape& shape) {
    matrix(Role::kRouter, shape.experts, hidden_);
    if (shape.scoring == Scoring::kSigmoid) vector(Role::kSelectionBias, shape.experts);
    add_gated({Role::kExpertGate, Role::kExpertUp, Role::kExpertDown}, shape.width, shape.experts);
    if (shape.shared_width == 0) return;
    if (shape.shared_gated) matrix(Role::kSharedRouter, 1, hidden_);
    add_gated({Role::kSharedGate, Role::kSharedUp, Role::kSharedDown}, shape.shared_width, 1);
  }

  void add_mixing(Role weights, Role base, Role scales) {
    vector(weights, kMixingWidth, kStreams * hidden_);
    vector(base, kMixingWidth);
    vector(scales, 3);
  }

  void add_mixer(const LayerDescription& layer, const AttentionShape& shape) {
    const int kv_width = shape.kv_heads * shape.head_size;
    matrix(Role::kQuery, shape.query_width(), hidden_);
    matrix(Role::kKey, kv_width, hidden_);
    if (!layer.values_from_keys) matrix(Role::kValue, kv_width, hidden_);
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
    if (shape.has_channel_decay()) return add_channel_delta(shape);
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

  void add_channel_delta(const DeltaShape& shape) {
    const int width = shape.output_width();
    for (const Role role : {Role::kQuery, Role::kKey, Role::kValue}) matrix(role, width, hidden_);
    for (const Role role : {Role::kGateLow, Role::kDecayLow}) matrix(role, shape.gate_rank, hidden_);
    for (const Role role : {Role::kGateWide, Role::kDecayWide}) matrix(role, width, shape.gate_rank);
    matrix(Role::kDeltaBeta, shape.value_heads, hidden_);
    matrix(Role::kAttentionOutput, hidden_, width);
    for (const Role role : {Role::kQueryConv, Role::kKeyConv, Role::kValueConv}) vector(role, width, kConvTaps);
    vector(Role::kDecayRate, shape.value_heads);
    vector(Role::kDecayBias, width);
    vector(Role::kDeltaNorm, shape.head_size);
  }

  void add_mixer(const LayerDescription& layer, const LatentShape& shape) {
    const int query_width = shape.heads * (shape.key_size + shape.shared_size);
    if (layer.query_rank > 0) {
      matrix(Role::kQueryLow, layer.query_rank, hidden_);
      vector(Role::kQueryLowNorm, layer.query_rank);
      matrix(Role::kQueryWide, query_width, layer.query_rank);
    } else {
      matrix(Role::kQuery, query_width, hidden_);
    }
    matrix(Role::kLatent, shape.latent_size + shape.shared_size, hidden_);
    vector(Role::kLatentNorm, shape.latent_size);
    if (model_.layout == Layout::kGguf) {
      specs_.push_back({{Role::kKeyAbsorption, layer_}, shape.absorbed_width(), shape.key_size, true, shape.heads});
      specs_.push_back({{Role::kValueExpansion, layer_}, shape.output_width(), shape.latent_size, true, shape.heads});
    } else {
      matrix(Role::kLatentExpansion, shape.heads * (shape.key_size + shape.value_size), shape.latent_size);
    }
    matrix(Role::kAttentionOutput, hidden_, shape.output_width());
    if (shape.indexer.heads > 0) add_indexer(shape.indexer, layer.query_rank);
  }

  void add_indexer(const IndexerShape& shape, int query_rank) {
    matrix(Role::kIndexQuery, shape.query_width(), query_rank);
    matrix(Role::kIndexKey, shape.head_size, hidden_);
    matrix(Role::kPoolGate, shape.head_size, hidden_);
    matrix(Role::kIndexWeights, shape.heads, hidden_);
    vector(Role::kIndexNorm, shape.head_size);
    vector(Role::kIndexBias, shape.head_size);
    vector(Role::kPoolBias, shape.pool_tokens, shape.head_size);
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

std::vector<TensorSpec> tensor_specs(ModelDescription description, Layout layout) {
  set_layout(description, layout);
  return tensor_specs(description);
}

bool is_routed_expert(Role role) {
  return role == Role::kExpertGate || role == Role::kExpertUp || role == Role::kExpertDown;
}

bool is_grouped(Role role) {
  return role == Role::kGateWide || role == Role::kDecayWide || role == Role::kLatentExpansion ||
         role == Role::kKeyAbsorption || role == Role::kValueExpansion;
}

bool is_lone_matrix(Role role) {
  return role == Role::kEmbedding || role == Role::kHead || role == Role::kDraftJoin || role == Role::kDraftEmbedding ||
         role == Role::kDraftHead;
}

}  // namespace lockstep
