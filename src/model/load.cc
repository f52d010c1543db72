#include "model/load.h"

#include <map>
#include <utility>

#include "base/progress.h"
#include "model/network.h"
#include "model/rope.h"
#include "model/weights.h"
#include "model/working_rows.h"

namespace lockstep {
namespace {

using Resources = std::vector<std::unique_ptr<Resource>>;

class NetworkLoader {
 public:
  NetworkLoader(const Model& model, Backend& backend, Resources& owned)
      : description_(model.description), weights_(*model.weights), backend_(backend), owned_(owned) {}

  Network load(const MemoryPlan& plan) {
    resident_experts_ = plan.resident_experts;
    for (const RowsSpec& spec : working_rows(description_, backend_.info(), plan.step_rows, plan.draft_head)) {
      rows_[{spec.use, spec.width}] = keep(backend_.make_rows(spec.kind, spec.capacity, spec.width));
    }
    Network network{.normalized = rows(RowsUse::kNormalized, description_.hidden),
                    .selected = rows(RowsUse::kSelected, description_.hidden),
                    .logits = rows(RowsUse::kLogits, description_.vocabulary)};
    network.trunk = load_trunk();
    if (plan.draft_head) network.draft = load_draft_head(network.trunk);
    network.cache = keep(backend_.make_cache(plan.shape, plan.capacity));
    return network;
  }

 private:
  template <class Kind>
  Kind* keep(std::unique_ptr<Kind> resource) {
    Kind* pointer = resource.get();
    owned_.push_back(std::move(resource));
    return pointer;
  }

  Rows* rows(RowsUse use, int width) const { return rows_.at({use, width}); }
  const Matrix* matrix(const MatrixSource& source) { return keep(backend_.make_matrix(source)); }
  const Matrix* matrix(Role role, int layer) { return matrix({.parts = {weights_.matrix({role, layer})}}); }
  const Vector* vector(Role role, int layer) { return keep(backend_.make_vector(weights_.vector({role, layer}))); }
  Norm norm(Role role, int layer) { return {vector(role, layer), description_.norm_epsilon}; }

  Stack load_trunk() {
    ProgressBar progress("Loading layers", description_.layers.size());
    Stack trunk{.embedding = matrix(Role::kEmbedding, kNoLayer),
                .stream = rows(RowsUse::kStream, description_.hidden),
                .final_norm = norm(Role::kFinalNorm, kNoLayer)};
    for (int index = 0; index < description_.draft_index(); ++index) {
      trunk.layers.push_back(load_layer(index));
      progress.advance();
    }
    trunk.head = description_.tied_embeddings ? trunk.embedding : matrix(Role::kHead, kNoLayer);
    return trunk;
  }

  DraftHead load_draft_head(const Stack& trunk) {
    const int index = description_.draft_index();
    const int hidden = description_.hidden;
    return {.embedded = rows(RowsUse::kDraftEmbedded, hidden),
            .embedding_norm = norm(Role::kDraftEmbeddingNorm, index),
            .hidden_norm = norm(Role::kDraftHiddenNorm, index),
            .joined = rows(RowsUse::kDraftJoined, 2 * hidden),
            .join = matrix(Role::kDraftJoin, index),
            .stack = {
                .embedding = description_.draft_has_embedding ? matrix(Role::kDraftEmbedding, index) : trunk.embedding,
                .stream = rows(RowsUse::kDraftStream, hidden),
                .layers = {load_layer(index)},
                .final_norm = norm(Role::kDraftFinalNorm, index),
                .head = description_.draft_has_head ? matrix(Role::kDraftHead, index) : trunk.head}};
  }

  Layer load_layer(int index) {
    const LayerDescription& described = description_.layer(index);
    LayerSources sources = weights_.layer_sources(described, index);
    Layer layer{.mixer_norm = norm(Role::kMixerNorm, index),
                .mixer_input = matrix(sources.mixer_input),
                .projected = rows(RowsUse::kProjected, projected_width(described)),
                .mixed = rows(RowsUse::kMixed, mixed_width(described)),
                .mixer_output = matrix(sources.mixer_output),
                .feed_forward_norm = norm(Role::kFeedForwardNorm, index)};
    if (const auto* shape = std::get_if<AttentionShape>(&described.mixer)) {
      layer.mixer = load_attention(*shape, described.query_key_norms, index);
    } else {
      layer.mixer = DeltaWeights{delta_layers_++, vector(Role::kConv, index), vector(Role::kDecayRate, index),
                                 vector(Role::kDecayBias, index), norm(Role::kDeltaNorm, index)};
    }
    if (sources.experts) {
      sources.experts->resident = resident_experts_;
      layer.feed_forward = ExpertFeedForward{keep(backend_.make_experts(*sources.experts)),
                                             rows(RowsUse::kExpertInput, description_.hidden)};
    } else {
      layer.feed_forward = PlainFeedForward{matrix(sources.gate_up), matrix(sources.down),
                                            rows(RowsUse::kInner, described.feed_forward_width)};
    }
    return layer;
  }

  AttentionWeights load_attention(const AttentionShape& shape, bool has_norms, int index) {
    const Vector*& frequencies = frequencies_[shape.rotary_size];
    if (frequencies == nullptr) {
      frequencies = keep(backend_.make_vector(rope_frequencies(description_.rope, shape.rotary_size)));
    }
    return {.layer = attention_layers_++,
            .query_norm = has_norms ? norm(Role::kQueryNorm, index) : Norm{},
            .key_norm = has_norms ? norm(Role::kKeyNorm, index) : Norm{},
            .frequencies = frequencies};
  }

  const ModelDescription& description_;
  const ModelWeights& weights_;
  Backend& backend_;
  Resources& owned_;
  std::map<std::pair<RowsUse, int>, Rows*> rows_;
  std::map<int, const Vector*> frequencies_;
  int attention_layers_ = 0;
  int delta_layers_ = 0;
  int resident_experts_ = 0;
};

class ModelExecutor final : public Executor {
 public:
  ModelExecutor(const Model& model, Backend& backend, const MemoryPlan& plan)
      : facts_{.vocabulary = model.description.vocabulary,
               .has_pages = !plan.shape.attention_layers.empty(),
               .has_slots = !plan.shape.delta_layers.empty(),
               .has_draft_head = plan.draft_head,
               .capacity = plan.capacity,
               .context = plan.context,
               .max_sequences = plan.max_sequences,
               .max_step_rows = plan.step_rows},
        backend_(backend),
        source_(model.source),
        network_(NetworkLoader(model, backend, resources_).load(plan)) {}

  const ExecutorFacts& facts() const override { return facts_; }

  void launch(const Step& step) override {
    const int outputs = checked_outputs(step);
    backend_.launch(step, may_replay_ ? kTrunkProgram : 0, [this, outputs] { run_trunk(backend_, network_, outputs); });
  }

  void launch_draft(const Step& step, DraftSource source) override {
    if (!network_.draft) fail("the model was loaded without a draft head");
    const DraftHead* draft = &*network_.draft;
    const int outputs = checked_outputs(step);
    const int program = source == DraftSource::kTrunk ? kFirstDraftProgram : kDeeperDraftProgram;
    backend_.launch(step, may_replay_ ? program : 0,
                    [this, draft, source, outputs] { run_draft(backend_, network_, *draft, source, outputs); });
  }

  StepResult collect() override { return backend_.collect(); }
  void allow_replay(bool allowed) override { may_replay_ = allowed; }
  void copy_page(int from, int to) override { network_.cache->copy_page(from, to); }
  void copy_slot(int from, int to) override { network_.cache->copy_slot(from, to); }

 private:
  static constexpr int kTrunkProgram = 1;
  static constexpr int kFirstDraftProgram = 2;
  static constexpr int kDeeperDraftProgram = 3;

  int checked_outputs(const Step& step) const {
    if (step.tokens.empty() || std::ssize(step.tokens) > facts_.max_step_rows) {
      fail("a step has {} tokens, but must have from 1 to {}", step.tokens.size(), facts_.max_step_rows);
    }
    for (const TokenId token : step.tokens) {
      if (token >= facts_.vocabulary) fail("token {} is outside the vocabulary of {}", token, facts_.vocabulary);
    }
    return static_cast<int>(step.outputs.size());
  }

  ExecutorFacts facts_;
  Backend& backend_;
  std::shared_ptr<WeightSource> source_;  // a back end may compute straight from its memory
  Resources resources_;
  Network network_;
  bool may_replay_ = true;
};

}  // namespace

std::unique_ptr<Executor> load_executor(const Model& model, Backend& backend, const MemoryPlan& plan) {
  model.source->prepare();
  return std::make_unique<ModelExecutor>(model, backend, plan);
}

}  // namespace lockstep
