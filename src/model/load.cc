#include "model/load.h"

#include "model/network_loader.h"
#include "model/weights.h"

namespace lockstep {
namespace {

class ModelExecutor final : public Executor {
 public:
  ModelExecutor(const Model& model, Backend& backend, const MemoryPlan& plan)
      : facts_{.vocabulary = model.description.vocabulary,
               .hidden = model.description.hidden,
               .has_pages = plan.shape.has_pages(),
               .has_slots = plan.shape.has_slots(),
               .has_draft_head = plan.draft_head,
               .capacity = plan.capacity,
               .context = plan.context,
               .max_sequences = plan.max_sequences,
               .max_step_rows = plan.step_rows},
        backend_(backend),
        source_(model.source),
        network_(load_network(model, backend, plan, resources_)) {}

  const ExecutorFacts& facts() const override { return facts_; }

  void launch(Program program, const Step& step) override {
    if (is_draft(program) && !network_.draft) fail("the model was loaded without a draft head");
    if (program != Program::kTrunkOutputs) check_tokens(step);
    const int outputs = static_cast<int>(step.outputs.size());
    const int id = may_replay_ && program != Program::kTrunkOutputs ? 1 + static_cast<int>(program) : 0;
    backend_.launch(step, id,
                    [this, program, outputs](Operations& ops) { run_program(ops, network_, program, outputs); });
  }

  StepResult collect() override { return backend_.collect(); }
  void allow_replay(bool allowed) override { may_replay_ = allowed; }
  void copy_page(int from, int to) override { network_.cache->copy_page(from, to); }
  void copy_slot(int from, int to) override { network_.cache->copy_slot(from, to); }

 private:
  void check_tokens(const Step& step) const {
    if (step.tokens.empty() || std::ssize(step.tokens) > facts_.max_step_rows) {
      fail("a step has {} tokens, but must have from 1 to {}", step.tokens.size(), facts_.max_step_rows);
    }
    for (const TokenId token : step.tokens) {
      if (token >= facts_.vocabulary) fail("token {} is outside the vocabulary of {}", token, facts_.vocabulary);
    }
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
