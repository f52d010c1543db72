#include "model/network_loader.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <utility>

#include "base/progress.h"
#include "model/rope.h"
#include "model/weights.h"
#include "model/working_rows.h"

namespace lockstep {
namespace {

constexpr float kIndexEpsilon = 1e-6F;

class NetworkLoader {
 public:
  NetworkLoader(const Model& model, Backend& backend, const MemoryPlan& plan, Resources& owned)
      : description_(model.description),
        hidden_(description_.hidden),
        weights_(*model.weights),
        backend_(backend),
        plan_(plan),
        owned_(owned) {}

  Network load() {
    for (const RowsSpec& spec : working_rows(description_, backend_.info(), plan_.step_rows, plan_.draft_head)) {
      rows_[{spec.use, spec.width}] = keep(backend_.make_rows(spec.kind, spec.capacity, spec.width));
    }
    Network network{.trunk = load_trunk(),
                    .embedding_scale = description_.embedding_scale,
                    .logit_cap = description_.logit_cap,
                    .branch = rows_[{RowsUse::kBranch, hidden_}],
                    .streams = rows_[{RowsUse::kStreams, kStreams * hidden_}],
                    .mixing = rows_[{RowsUse::kMixing, kMixingWidth}],
                    .selected = rows(RowsUse::kSelected, hidden_),
                    .logits = rows(RowsUse::kLogits, description_.vocabulary)};
    if (plan_.draft_head) network.draft = load_draft_head(network.trunk);
    network.cache = keep(backend_.make_cache(plan_.shape, plan_.capacity));
    return network;
  }

 private:
  template <class Kind>
  Kind* keep(std::unique_ptr<Kind> resource) {
    Kind* pointer = resource.get();
    owned_.push_back(std::move(resource));
    return pointer;
  }

  // These serve the layer in hand, or none.
  const LayerDescription& layer() const { return description_.layer(index_); }
  Rows* rows(RowsUse use, int width) const { return rows_.at({use, width}); }
  const Matrix* matrix(Role role) { return keep(backend_.make_matrix({.parts = {weights_.matrix({role, index_})}})); }
  const Matrix* matrix(Product product) { return keep(backend_.make_matrix(sources_.products.at(product))); }
  const GroupedMatrix* grouped(GroupedProduct product) {
    return keep(backend_.make_grouped(sources_.grouped.at(product), weights_.grouped_values(product, layer(), index_)));
  }
  const std::vector<float>& values(Role role) const { return weights_.vector({role, index_}); }
  const Vector* vector(const std::vector<float>& values) { return keep(backend_.make_vector(values)); }
  const Vector* vector(Role role) { return vector(values(role)); }
  Norm norm(Role role) { return {vector(role), description_.norm_epsilon}; }
  Entry entry(Role role, RowsUse use = RowsUse::kNormalized) { return {norm(role), rows(use, hidden_)}; }

  Stack load_trunk() {
    ProgressBar progress("Loading layers", description_.layers.size());
    Stack trunk{.embedding = matrix(Role::kEmbedding),
                .stream = rows(RowsUse::kStream, hidden_),
                .head_entry = entry(Role::kFinalNorm)};
    for (index_ = 0; index_ < description_.draft_index(); ++index_) {
      trunk.layers.push_back(load_layer());
      progress.advance();
    }
    index_ = kNoLayer;
    trunk.head = description_.tied_embeddings ? trunk.embedding : matrix(Role::kHead);
    return trunk;
  }

  DraftHead load_draft_head(const Stack& trunk) {
    index_ = description_.draft_index();
    return {.embedded = rows(RowsUse::kDraftEmbedded, hidden_),
            .embedding_norm = norm(Role::kDraftEmbeddingNorm),
            .hidden_norm = norm(Role::kDraftHiddenNorm),
            .joined = rows(RowsUse::kDraftJoined, 2 * hidden_),
            .join = matrix(Role::kDraftJoin),
            .stack = {.embedding = description_.draft_has_embedding ? matrix(Role::kDraftEmbedding) : trunk.embedding,
                      .stream = rows(RowsUse::kDraftStream, hidden_),
                      .layers = {load_layer()},
                      .head_entry = entry(Role::kDraftFinalNorm),
                      .head = description_.draft_has_head ? matrix(Role::kDraftHead) : trunk.head}};
  }

  Layer load_layer() {
    sources_ = weights_.layer_sources(layer(), index_);
    const bool has_plain = layer().feed_forward_width > 0;
    Layer loaded{.mixer_entry = entry(Role::kMixerNorm), .mixed = rows(RowsUse::kMixed, mixed_width(layer()))};
    std::visit([&](const auto& shape) { loaded.mixer = load_mixer(shape); }, layer().mixer);
    loaded.mixer_output = matrix(Product::kMixerOutput);
    loaded.feed_forward_entry = entry(Role::kFeedForwardNorm, has_plain ? RowsUse::kNormalized : RowsUse::kExpertInput);
    if (!sources_.experts) {
      loaded.feed_forward = load_plain();
    } else if (has_plain) {
      loaded.feed_forward = load_both(*sources_.experts);
    } else {
      loaded.feed_forward = ExpertFeedForward{load_experts(*sources_.experts)};
    }
    load_residual(loaded);
    return loaded;
  }

  AttentionMixer load_mixer(const AttentionShape& shape) {
    const Vector*& frequencies = frequencies_[{shape.window > 0, shape.rotary_size}];
    if (frequencies == nullptr) frequencies = vector(rope_frequencies(description_.rope_of(shape), shape.rotary_size));
    AttentionWeights weights{.layer = attention_layers_++, .frequencies = frequencies};
    if (layer().query_key_norms) {
      weights.query_norm = norm(Role::kQueryNorm);
      weights.key_norm = norm(Role::kKeyNorm);
    }
    if (layer().value_norm)
      weights.value_norm = {vector(std::vector(shape.head_size, 1.0F)), description_.norm_epsilon};
    return {matrix(Product::kMixerInput), rows(RowsUse::kProjected, shape.projected_width()), weights};
  }

  DeltaMixer load_mixer(const DeltaShape& shape) {
    const bool is_kda = shape.has_channel_decay();
    const Vector* conv = is_kda ? vector(weights_.vectors({Role::kQueryConv, Role::kKeyConv, Role::kValueConv}, index_))
                                : vector(Role::kConv);
    return {
        .input = matrix(Product::kMixerInput),
        .projected = rows(RowsUse::kProjected, shape.projected_width()),
        .weights = {delta_layers_++, conv, vector(Role::kDecayRate), vector(Role::kDecayBias), norm(Role::kDeltaNorm)},
        .widen_gates = is_kda ? grouped(GroupedProduct::kGates) : nullptr,
        .gates = is_kda ? rows(RowsUse::kGates, 2 * shape.output_width()) : nullptr};
  }

  LatentMixer load_mixer(const LatentShape& shape) {
    const float epsilon = description_.latent_epsilon;
    LatentMixer mixer{.key_input = matrix(Product::kMixerInput),
                      .keys = rows(RowsUse::kProjected, shape.key_width()),
                      .query_input = matrix(Product::kQueries),
                      .queries = rows(RowsUse::kQueries, shape.query_width()),
                      .absorb = grouped(GroupedProduct::kKeyAbsorption),
                      .absorbed = rows(RowsUse::kAbsorbed, shape.absorbed_width()),
                      .weights = {.layer = latent_layers_++, .latent_norm = {vector(Role::kLatentNorm), epsilon}},
                      .attended = rows(RowsUse::kAttended, shape.absorbed_width()),
                      .expand = grouped(GroupedProduct::kValueExpansion)};
    if (const int rank = layer().query_rank; rank > 0) {
      mixer.bottleneck = {matrix(Product::kQueryLow),
                          rows(RowsUse::kQueryLow, rank),
                          {vector(Role::kQueryLowNorm), epsilon},
                          rows(RowsUse::kQueryLowNormalized, rank)};
    }
    if (shape.indexer.heads > 0) {
      mixer.weights.index_norm = {vector(Role::kIndexNorm), kIndexEpsilon};
      mixer.weights.index_bias = vector(Role::kIndexBias);
      mixer.weights.pool_bias = vector(Role::kPoolBias);
    }
    return mixer;
  }

  PlainFeedForward load_plain() {
    return {matrix(Product::kGateUp), matrix(Product::kDown), rows(RowsUse::kInner, layer().feed_forward_width)};
  }

  const Experts* load_experts(ExpertsSource& source) {
    source.resident = plan_.resident_experts;
    source.from_disk = plan_.experts_from_disk;
    return keep(backend_.make_experts(source));
  }

  TwoFeedForwards load_both(ExpertsSource& experts) {
    std::vector<float> router_weights = values(Role::kRouterNorm);
    for (float& weight : router_weights) weight /= std::sqrt(static_cast<float>(hidden_));
    return {.plain = load_plain(),
            .plain_branch_norm = norm(Role::kPlainBranchNorm),
            .expert_norm = norm(Role::kExpertNorm),
            .expert_input = rows(RowsUse::kExpertInput, hidden_),
            .router_norm = {vector(router_weights), description_.norm_epsilon},
            .router_input = rows(RowsUse::kRouterInput, hidden_),
            .experts = load_experts(experts),
            .expert_branch = rows(RowsUse::kExpertBranch, hidden_),
            .expert_branch_norm = norm(Role::kExpertBranchNorm)};
  }

  void load_residual(Layer& loaded) {
    loaded.mixer_exit.residual = loaded.feed_forward_exit.residual = layer().residual;
    if (layer().residual == Residual::kNormed) {
      loaded.mixer_exit.branch_norm = norm(Role::kMixerBranchNorm);
      loaded.feed_forward_exit.branch_norm = norm(Role::kFeedForwardBranchNorm);
      loaded.feed_forward_exit.factor = values(Role::kLayerScale).front();
    } else if (layer().residual == Residual::kMixed) {
      load_mixing(Role::kMixerMixing, Role::kMixerMixingBase, Role::kMixerMixingScales, loaded.mixer_entry);
      load_mixing(Role::kFeedForwardMixing, Role::kFeedForwardMixingBase, Role::kFeedForwardMixingScales,
                  loaded.feed_forward_entry);
    }
  }

  void load_mixing(Role weights, Role base, Role scales, Entry& entry) {
    entry.mixing_matrix = vector(weights);
    entry.mixing = {.base = vector(base),
                    .norm_epsilon = description_.norm_epsilon,
                    .epsilon = description_.mixing_epsilon,
                    .rounds = description_.mixing_rounds};
    std::ranges::copy(values(scales), entry.mixing.scales.begin());
  }

  const ModelDescription& description_;
  const int hidden_;
  const ModelWeights& weights_;
  Backend& backend_;
  const MemoryPlan& plan_;
  Resources& owned_;
  std::map<std::pair<RowsUse, int>, Rows*> rows_;
  std::map<std::pair<bool, int>, const Vector*> frequencies_;  // by whether there is a window, and the rotary size
  int index_ = kNoLayer;
  LayerSources sources_;
  int attention_layers_ = 0;
  int delta_layers_ = 0;
  int latent_layers_ = 0;
};

}  // namespace

Network load_network(const Model& model, Backend& backend, const MemoryPlan& plan, Resources& owned) {
  return NetworkLoader(model, backend, plan, owned).load();
}

}  // namespace lockstep
