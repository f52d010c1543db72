// Models split over logical devices, against the same models on one.
#include <gmock/gmock.h>

#include <bit>
#include <chrono>
#include <condition_variable>
#include <mutex>

#include "base/log.h"
#include "base/strings.h"
#include "engine/driver.h"
#include "engine/random_tokens.h"
#include "model/adapters/targets.h"
#include "model/fixtures.h"
#include "model/pipeline/pipeline_executor.h"
#include "model/pipeline/stage_plans.h"
#include "model/programs.h"
#include "session/loaded_model.h"

namespace lockstep {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr LoadOptions kLoad{.draft_head = true,
                            .context = 256,
                            .max_sequences = 8,
                            .step_rows = 128,
                            .enable_lora = true,
                            .max_loras = 1,
                            .max_lora_rank = 2,
                            .micro_batch_rows = 16};

BackendOptions in_stages(Device device, int stages) {
  return {
      .device = device, .threads = 1, .stages = stages, .gpus = std::vector(device == Device::kCuda ? stages : 0, 0)};
}

// Between them, these use everything that a step can carry.
std::vector<Request> varied_requests(const Model& model, const ExecutorFacts& facts) {
  RandomTokens random(1, facts.vocabulary);
  const std::vector<TokenId> passage = random.draw(20);
  std::vector<Request> requests = {
      {.prompt = joined(joined(passage, random.draw(50)), passage), .sampling = {.temperature = 0}},
      {.prompt = random.draw(9), .sampling = {.repetition_penalty = 1.3F, .frequency_penalty = 0.5F}},
      {.prompt = random.draw(70), .score_prompt = true},
      {.prompt = random.draw(40), .sampling = {.logit_bias = {{0, 100.0F}}}},
      {.prompt = random.draw(30)},
      {.prompt = random.draw(45)},
  };
  requests[3].make_constraint = alternating_parity(facts.vocabulary, 4);
  requests[4].adapter = random_adapter(model, 2, 1);
  requests[5].spans = {made_up_image(0, 10, 3, 4, facts.hidden)};
  for (Request& request : requests) {
    request.max_tokens = 10;
    request.keep_logits_every = 1;
    request.keep_hidden = true;
    if (!facts.routing.expert_layers.empty()) request.routed_experts_from = 0;
  }
  return requests;
}

class Split : public FixtureTest {};

TEST_P(Split, HasTheBitsOfOneDeviceWithACutWhereverOneMayFall) {
  set_log_level(LogLevel::kWarning);
  const Model model = open_model(fixture_path(fixture()));
  const int stages = length(indivisible_stages(model.description));
  if (stages == 1) {
    EXPECT_THAT([&] { deploy(model, in_stages(device(), 2), kLoad); },
                ThrowsMessage<UsageError>(HasSubstr("at most 1 stage")));
    return;
  }
  const LoadedModel whole(model, in_stages(device(), 1), kLoad);
  const LoadedModel split(model, in_stages(device(), stages), kLoad);
  EXPECT_EQ(split.hash, whole.hash);
  const std::vector<Request> requests = varied_requests(model, whole.executor->facts());
  Driver expected(*whole.executor, kNothingShared);
  for (const Request& request : requests) expected.add(request);
  expected.finish();

  for (const EngineOptions& options : {EngineOptions{.speculation = Speculation::kOff}, {.draft_length = 3}}) {
    Driver driver(*split.executor, options);
    for (const Request& request : requests) {
      if (driver.add(request) % 2 == 1) driver.step();
    }
    driver.finish();
    for (int id = 0; id < length(requests); ++id) EXPECT_EQ(difference(driver[id], expected[id]), "") << id;
    EXPECT_TRUE(options.draft_length > 0 || driver.statistics().steps_sampled_apart > 0);
    EXPECT_EQ(difference(driver.run(requests[0]), expected[0]), "");
    EXPECT_GT(driver[length(requests)].cached_tokens, 0);
  }
  EXPECT_GT(dynamic_cast<PipelineExecutor&>(*split.executor).cut_steps(), 4);
}

std::vector<FixtureOnDevice> split_fixtures() {
  std::vector<FixtureOnDevice> tests = on_every_device(every_fixture());
  // What crosses a cut differs only with the kind of residual connection.
  std::erase_if(tests, [](const auto& test) {
    if (test.device == Device::kCuda) return !is_listed(test.fixture, "qwen3.5-moe gemma4-moe glm5 qwen4-exp");
    return test.device == Device::kReference && test.fixture != "qwen3";
  });
  return tests;
}

INSTANTIATE_TEST_SUITE_P(Fixtures, Split, testing::ValuesIn(split_fixtures()), test_name);

// Passes everything on, and lets a test act before each launch.
class WatchedStage final : public StageExecutor {
 public:
  using Watcher = std::function<void(int launches, StageExecutor&)>;
  WatchedStage(std::unique_ptr<StageExecutor> inner, Watcher watcher)
      : inner_(std::move(inner)), watcher_(std::move(watcher)) {}

  void launch(Program program, const Step& step) override {
    watcher_(launches_++, *inner_);
    inner_->launch(program, step);
  }
  const ExecutorFacts& facts() const override { return inner_->facts(); }
  StepResult collect() override { return inner_->collect(); }
  void allow_replay(bool allowed) override { inner_->allow_replay(allowed); }
  void copy_page(int from, int to) override { inner_->copy_page(from, to); }
  void copy_slot(int from, int to) override { inner_->copy_slot(from, to); }
  void refill(const ModelWeights& weights, const std::set<int>& layers) override { inner_->refill(weights, layers); }
  std::vector<Holdings> holdings() override { return inner_->holdings(); }
  const StageRows& rows() const override { return inner_->rows(); }
  RowTransfer& transfer() override { return inner_->transfer(); }

 private:
  std::unique_ptr<StageExecutor> inner_;
  Watcher watcher_;
  int launches_ = 0;
};

// Lets threads through once all have come, and fails after a time that no working pipeline needs.
class Meeting {
 public:
  explicit Meeting(int threads) : missing_(threads) {}

  void attend() {
    std::unique_lock lock(mutex_);
    --missing_;
    arrived_.notify_all();
    if (!arrived_.wait_for(lock, std::chrono::minutes(1), [&] { return missing_ <= 0; })) fail("nobody else came");
  }
  bool took_place() const { return missing_ == 0; }

 private:
  std::mutex mutex_;
  std::condition_variable arrived_;
  int missing_;
};

class Pipeline : public FixtureTest {
 protected:
  static constexpr int kStages = 3;
  using Watcher = std::function<void(int stage, int launches, StageExecutor&)>;

  Executor& load(const Watcher& watcher) {
    executor_.reset();
    deployment_ = deploy(model_, in_stages(device(), kStages), kLoad);
    std::vector<std::unique_ptr<StageExecutor>> stages;
    for (int stage = 0; stage < kStages; ++stage) {
      stages.push_back(
          std::make_unique<WatchedStage>(load_executor(model_, *deployment_.backends[stage], deployment_.stages[stage]),
                                         std::bind_front(watcher, stage)));
    }
    executor_ = join_stages(std::move(stages), 1);
    return *executor_;
  }
  Executor& load_unwatched() {
    return load([](int /*stage*/, int /*launches*/, StageExecutor& /*executor*/) {});
  }

  // One token for each of kStages sequences. After the first step it is the one that the sequence has drawn.
  static Step decode_step(int position) {
    Step step{.keep_logits = true};
    for (int index = 0; index < kStages; ++index) {
      step.tokens.push_back(position == 0 ? 5 + index : drawn_token(index));
      step.sequences.push_back(
          {.first_row = index, .rows = 1, .position = position, .first_page = index, .state_slot = index});
      step.pages.push_back(index);
      step.outputs.push_back({.row = index, .position = position + 1});
    }
    return step;
  }

  static std::vector<float> logits_of_two_steps(Executor& executor) {
    executor.launch(Program::kTrunk, decode_step(0));
    executor.launch(Program::kTrunk, decode_step(1));
    executor.collect();
    return executor.collect().logits;
  }

  const Model model_ = open_model(fixture_path(fixture()));
  Deployment deployment_;
  std::unique_ptr<PipelineExecutor> executor_;
};

// In the fourth turn the first stage has begun the second step, whose other tokens the later stages have yet to draw.
TEST_P(Pipeline, EveryStageWorksAtOnceWithinAStepAndAcrossTwo) {
  for (const int turn : {kStages - 1, kStages}) {
    Meeting meeting(kStages);
    logits_of_two_steps(load([&](int stage, int launches, StageExecutor& /*executor*/) {
      if (stage + launches == turn) meeting.attend();
    }));
    EXPECT_TRUE(meeting.took_place());
  }
}

TEST_P(Pipeline, AResidualThatCrossesIn16BitsWouldBeNoticed) {
  const LoadedModel whole(model_, in_stages(device(), 1), kLoad);
  const std::vector<float> expected = logits_of_two_steps(*whole.executor);
  const int vocabulary = model_.description.vocabulary;
  EXPECT_EQ(differing_rows(logits_of_two_steps(load_unwatched()), expected, vocabulary), 0);
  Executor& rounding = load([&](int stage, int /*launches*/, StageExecutor& executor) {
    if (stage != 1) return;
    Rows& residual = *executor.rows().entering.front();
    std::vector<float> values = deployment_.backends[stage]->read_rows(residual);
    for (float& value : values) value = std::bit_cast<float>(std::bit_cast<uint32_t>(value) & 0xFFFF0000U);
    deployment_.backends[stage]->write_rows(values, residual);
  });
  EXPECT_EQ(differing_rows(logits_of_two_steps(rounding), expected, vocabulary), kStages);
}

// A head that got the wrong rows would change no reply, and only draft badly.
TEST_P(Pipeline, TheDraftHeadGetsTheRowsOfAllMicroBatches) {
  const auto draft_logits = [](Executor& executor) {
    Step step = lone_sequence_step(RandomTokens(1, executor.facts().vocabulary).draw(60), 0, 1);
    executor.launch(Program::kTrunk, step);
    executor.collect();
    for (int row = 0; row < length(step.tokens); ++row) step.source_rows.push_back(row);
    executor.launch(Program::kFirstDraft, step);
    return executor.collect().logits;
  };
  const LoadedModel whole(model_, in_stages(device(), 1), kLoad);
  EXPECT_EQ(
      differing_rows(draft_logits(load_unwatched()), draft_logits(*whole.executor), model_.description.vocabulary), 0);
  EXPECT_EQ(executor_->cut_steps(), 1);
}

TEST_P(Pipeline, AFailureInAnyStageFailsItsStepAndTheOneThatNeedsItsTokensAndNoOther) {
  const std::vector<float> expected = logits_of_two_steps(load_unwatched());
  for (int failing = 0; failing < kStages; ++failing) {
    Executor& executor = load([&](int stage, int launches, StageExecutor& /*executor*/) {
      if (stage == failing && launches == 1) fail("planted");
    });
    executor.launch(Program::kTrunk, decode_step(0));
    executor.launch(Program::kTrunk, decode_step(1));
    for (int step = 0; step < 2; ++step) EXPECT_THAT([&] { executor.collect(); }, ThrowsMessage<Error>("planted"));
    EXPECT_EQ(logits_of_two_steps(executor), expected);
  }
}

TEST_P(Pipeline, ACopyThatFailsFailsTheNextStep) {
  Executor& executor = load_unwatched();
  executor.copy_page(0, 1 << 24);
  executor.launch(Program::kTrunk, decode_step(0));
  EXPECT_THAT([&] { executor.collect(); }, ThrowsMessage<Error>(HasSubstr("no page")));
  EXPECT_NO_THROW(logits_of_two_steps(executor));
}

INSTANTIATE_TEST_SUITE_P(Fixtures, Pipeline,
                         testing::Values(FixtureOnDevice{"qwen3.5", Device::kCpu},
                                         FixtureOnDevice{"qwen3.5", Device::kCuda}),
                         test_name);

}  // namespace
}  // namespace lockstep
