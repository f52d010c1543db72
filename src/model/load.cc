#include "model/load.h"

#include <utility>
#include <vector>

#include "model/adapters/adapter_table.h"
#include "model/programs.h"
#include "model/vision/loaded_tower.h"
#include "model/weights/weight_table.h"

namespace lockstep {
namespace {

constexpr int kProgramIds = 8;  // more than there are Programs

class LoadedExecutor final : public StageExecutor {
 public:
  LoadedExecutor(const Model& model, Backend& backend, const MemoryPlan& plan, const Blueprint& blueprint)
      : facts_{.vocabulary = model.description.vocabulary,
               .hidden = model.description.hidden,
               .adapters = plan.adapters,
               .adapter_rank = plan.adapter_rank,
               .has_pages = plan.shape.has_pages(),
               .has_slots = plan.shape.has_slots(),
               .has_draft_head = plan.draft_head,
               .capacity = plan.capacity,
               .context = plan.context,
               .max_sequences = plan.max_sequences,
               .max_step_rows = plan.step_rows,
               .routing = blueprint.routing,
               .page_bytes = plan.page_bytes,
               .slot_bytes = plan.slot_bytes},
        backend_(backend),
        stage_(plan.stage),
        pooling_(model.pooling),
        draft_layer_(model.description.draft_index()),
        source_(model.source),
        weights_(blueprint, backend, plan) {
    Loaded loaded;
    for (const RowsSpec& spec : blueprint.rows) {
      const int count = spec.count(plan.step_rows, plan.head_tile, plan.max_sequences);
      rows_.push_back(backend.make_rows(spec.kind, count, spec.width));
      loaded.rows.push_back(rows_.back().get());
    }
    source_->prepare();
    weights_.make(*model.weights);
    take_classifier(*model.weights);
    loaded.weights = weights_.resources();
    adapters_ = AdapterTable(blueprint.adaptable, loaded.weights, backend, plan.adapters, plan.adapter_rank);
    cache_ = backend.make_cache(plan.shape, plan.capacity);
    loaded.cache = cache_.get();
    facts_.cache_layout = cache_->layout();
    if (model.tower) {
      if (stage_.is_first()) tower_ = std::make_unique<LoadedTower>(model, backend);
      facts_.sees_images = true;
      facts_.embedding_parts = model.tower->shape.embedding_parts();
    }
    programs_ = make_programs(model.description, plan.draft_head, loaded, stage_, stage_rows_);
  }

  const ExecutorFacts& facts() const override { return facts_; }

  void launch(Program program, const Step& step) override {
    const auto found = programs_.find(program);
    if (found == programs_.end()) fail("the model was loaded without a draft head");
    const bool has_tokens = program != Program::kTrunkOutputs;
    if (has_tokens) check_inputs(step);
    backend_.launch(step, may_replay_ && has_tokens ? first_program_id_ + static_cast<int>(program) : 0,
                    [&](Operations& ops) { found->second(ops, *cache_, step); });
  }

  StepResult collect() override { return backend_.collect(); }
  std::vector<float> pool(std::span<const float> hidden) const override {
    return classifier_.empty() ? Executor::pool(hidden) : classifier_logits(classifier_, hidden);
  }
  ImageEncoder* image_encoder() override { return tower_.get(); }
  void allow_replay(bool allowed) override { may_replay_ = allowed; }
  void copy_page(int from, int to) override { cache_->copy_page(from, to); }
  void copy_slot(int from, int to) override { cache_->copy_slot(from, to); }
  void read_cache(CacheUnit unit, int index, std::span<uint8_t> to) override { cache_->read(unit, index, to); }
  void write_cache(CacheUnit unit, int index, std::span<const uint8_t> from) override {
    cache_->write(unit, index, from);
  }
  std::shared_ptr<uint8_t> staging_memory(int64_t bytes) override { return cache_->staging_memory(bytes); }
  void load_adapter(int slot, const Adapter& adapter) override { adapters_.fill(slot, adapter, stage_); }
  const StageRows& rows() const override { return stage_rows_; }
  RowTransfer& transfer() override { return dynamic_cast<RowTransfer&>(backend_); }

  void refill(const ModelWeights& weights, const std::set<int>& layers) override {
    if (weights_.refill(weights, layers)) first_program_id_ += kProgramIds;
    take_classifier(weights);
  }

  std::vector<Holdings> holdings() override {
    Holdings all{.backend = &backend_, .working_memory = {cache_.get()}};
    for (const auto& rows : rows_) all.working_memory.push_back(rows.get());
    for (const auto& slots : adapters_.resources()) all.working_memory.push_back(slots.get());
    if (tower_) {
      all.tower = tower_.get();
      all.draft_weights = tower_->weights();
      for (Resource* rows : tower_->rows()) all.working_memory.push_back(rows);
    }
    const std::vector<Resource*> weights = weights_.resources();
    for (size_t index = 0; index < weights.size(); ++index) {
      (weights_.layer_of(index) == draft_layer_ ? all.draft_weights : all.trunk_weights).push_back(weights[index]);
    }
    return {all};
  }

 private:
  void take_classifier(const ModelWeights& weights) {
    if (!pooling_.labels.empty()) classifier_ = weights.vector({kClassifier.name});
  }

  void check_inputs(const Step& step) const {
    if (step.tokens.empty() || std::ssize(step.tokens) > facts_.max_step_rows) {
      fail("a step has {} tokens, but must have from 1 to {}", step.tokens.size(), facts_.max_step_rows);
    }
    for (const TokenId token : step.tokens) {
      if (token >= facts_.vocabulary) fail("token {} is outside the vocabulary of {}", token, facts_.vocabulary);
    }
    for (const StepSequence& sequence : step.sequences) {
      if (sequence.adapter < 0 || sequence.adapter > facts_.adapters)
        fail("adapter {} is not loaded", sequence.adapter);
    }
  }

  ExecutorFacts facts_;
  Backend& backend_;
  Stage stage_;
  Pooling pooling_;
  std::vector<float> classifier_;
  int draft_layer_;
  std::shared_ptr<WeightSource> source_;  // a back end may compute straight from its memory
  std::vector<std::unique_ptr<Rows>> rows_;
  WeightTable weights_;
  AdapterTable adapters_;
  std::unique_ptr<Cache> cache_;
  Programs programs_;
  std::unique_ptr<LoadedTower> tower_;
  StageRows stage_rows_;
  int first_program_id_ = 1;  // new ids leave the steps recorded so far behind
  bool may_replay_ = true;
};

}  // namespace

std::unique_ptr<StageExecutor> load_executor(const Model& model, Backend& backend, const MemoryPlan& plan) {
  return std::make_unique<LoadedExecutor>(model, backend, plan,
                                          make_blueprint(model.description, plan.draft_head, plan.stage));
}

}  // namespace lockstep
