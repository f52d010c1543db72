// The engine at full load, on an executor that computes nothing and only adds up what a GPU would take.
#include <gtest/gtest.h>

#include <algorithm>
#include <ctime>
#include <deque>
#include <limits>
#include <utility>
#include <vector>

#include "engine/offload_budget.h"
#include "engine/random_tokens.h"
#include "engine/scheduler.h"

namespace lockstep {
namespace {

constexpr int kVocabulary = 100'000;
const EngineOptions kNoDrafts{.speculation = Speculation::kOff};

// The times are about those of a 35B mixture of experts on an H200.
class TimedModel final : public Executor {
 public:
  static constexpr double kStepSeconds = 8e-3;
  static constexpr double kRowSeconds = 14e-6;
  static constexpr double kHostPageSeconds = 30e-6;
  static constexpr double kHostSlotSeconds = 1.5e-3;

  TimedModel(int sequences, const CacheCapacity& capacity)
      : facts_{.vocabulary = kVocabulary,
               .has_pages = true,
               .has_slots = true,
               .capacity = capacity,
               .context = 1 << 19,
               .max_sequences = sequences,
               .max_step_rows = 8192} {}

  const ExecutorFacts& facts() const override { return facts_; }
  void launch(Program /*program*/, const Step& step) override {
    step_rows.push_back(length(step.tokens));
    now += kStepSeconds + kRowSeconds * length(step.tokens);
    outstanding_.push_back({.samples = std::vector<Sample>(step.outputs.size())});
  }
  StepResult collect() override {
    StepResult result = std::move(outstanding_.front());
    outstanding_.pop_front();
    return result;
  }
  void allow_replay(bool /*allowed*/) override {}
  void copy_page(int from, int to) override { copy(std::max(from, to) >= facts_.capacity.pages, kHostPageSeconds); }
  void copy_slot(int from, int to) override { copy(std::max(from, to) >= facts_.capacity.slots, kHostSlotSeconds); }

  double now = 0;
  double copying = 0;
  std::vector<int> step_rows;

 private:
  void copy(bool crosses_bus, double seconds) {
    now += crosses_bus ? seconds : 0;
    copying += crosses_bus ? seconds : 0;
  }

  ExecutorFacts facts_;
  std::deque<StepResult> outstanding_;
};

struct Rig {
  Rig(int sequences, const CacheCapacity& capacity) : model(sequences, capacity) {}

  void add(std::vector<TokenId> prompt, int reply_tokens) {
    scheduler.add(++requests, {.prompt = std::move(prompt), .max_tokens = reply_tokens},
                  [](const Event& event) { EXPECT_EQ(event.error, ""); });
  }
  void add_random(int count, int prompt_tokens, int reply_tokens) {
    for (int index = 0; index < count; ++index) add(random.draw(prompt_tokens), reply_tokens);
  }
  void finish() {
    scheduler.run_until([] { return false; });
    EXPECT_EQ(scheduler.statistics().finished_requests, requests);
    scheduler.check_memory();
  }
  // Of these prompts, sent one by one, the share of tokens that the cache had.
  double hit_rate(const std::vector<std::vector<TokenId>>& prompts) {
    const EngineStatistics before = scheduler.statistics();
    for (const std::vector<TokenId>& prompt : prompts) {
      add(prompt, 1);
      finish();
    }
    const EngineStatistics after = scheduler.statistics();
    return static_cast<double>(after.cached_prompt_tokens - before.cached_prompt_tokens) /
           static_cast<double>(after.prompt_tokens - before.prompt_tokens);
  }
  std::vector<std::vector<TokenId>> draw_prompts(int count, int tokens) {
    std::vector<std::vector<TokenId>> prompts(count);
    for (std::vector<TokenId>& prompt : prompts) prompt = random.draw(tokens);
    return prompts;
  }

  TimedModel model;
  Scheduler scheduler{model, kNoDrafts, {}, [this] { return model.now; }};
  RandomTokens random{3, kVocabulary};
  int requests = 0;
};

TEST(FullLoad, ASaturatedRunTakesLittleMoreThanItsRowsAndItsRepliesSteps) {
  Rig rig(256, {.pages = 6000, .slots = 400, .host_pages = 1000, .host_slots = 30});
  for (int round = 0; round < 3; ++round) {
    const double start = rig.model.now;
    rig.add_random(256, 1024, 128);
    rig.finish();
    const double least = 256 * (1024 + 127) * TimedModel::kRowSeconds + 128 * TimedModel::kStepSeconds;
    EXPECT_LT(rig.model.now - start, 1.08 * least) << "in round " << round;
  }
}

TEST(FullLoad, BesideRepliesEachPromptAddsOneChunkToAStepOfWholeTiles) {
  for (const int prompts : {1, 3, 20}) {
    Rig rig(256, {.pages = 20'000, .slots = 400});
    rig.add_random(100, 1, 1000);
    rig.scheduler.advance();
    rig.add_random(prompts, 20'000, 1);
    for (int step = 0; step < 2; ++step) {
      rig.scheduler.advance();
      EXPECT_EQ(rig.model.step_rows.back(), std::min(1024 * prompts, 8192));
    }
  }
}

class HostTier : public testing::Test {
 protected:
  void churn() {
    rig_.add_random(1000, 1000, 2);
    rig_.finish();
  }

  Rig rig_{4, {.pages = 80, .slots = 8, .host_pages = 800, .host_slots = 50}};
};

TEST_F(HostTier, PrefixesThatNobodyAsksForAgainCostLittleTime) {
  churn();
  EXPECT_LT(rig_.model.copying, 0.02 * rig_.model.now);
}

TEST_F(HostTier, ItKeepsEverythingWhileItIsBeingRead) {
  const auto conversations = rig_.draw_prompts(10, 1000);
  rig_.hit_rate(conversations);
  for (int round = 0; round < 30; ++round) {
    rig_.hit_rate(rig_.draw_prompts(10, 1000));
    ASSERT_GT(rig_.hit_rate(conversations), 0.99) << "in round " << round;
  }
}

TEST_F(HostTier, ItFillsAgainAfterAPause) {
  churn();
  rig_.model.now += OffloadBudget::kTurnoverSeconds;
  const auto conversations = rig_.draw_prompts(30, 1000);
  rig_.hit_rate(conversations);
  EXPECT_GT(rig_.hit_rate(conversations), 0.99);
}

// The host's processor time for `work(size)`, divided by `size`. The best of three leaves out other programs' share.
template <class Work>
double cost_of_each(int size, const Work& work) {
  double least = std::numeric_limits<double>::max();
  for (int attempt = 0; attempt < 3; ++attempt) least = std::min(least, static_cast<double>(work(size)));
  return least / size;
}

std::clock_t time_to_finish(Rig& rig) {
  const std::clock_t start = std::clock();
  rig.scheduler.run_until([] { return false; });
  return std::clock() - start;
}

// Each compares sizes 16 times apart, so a cost that grew with the square would be far outside the bound.
constexpr double kMostGrowth = 4;

TEST(HostCost, GrowsNoFasterThanTheSequences) {
  // Short prompts put every checkpoint on one node, and the third round evicts.
  for (const auto& [prompt_tokens, reply_tokens] : {std::pair(20, 2), std::pair(300, 32)}) {
    const auto run = [&, prompt = prompt_tokens, reply = reply_tokens](int sequences) {
      Rig rig(sequences, {.pages = 12 * sequences, .slots = 2 * sequences, .host_slots = sequences});
      rig.add_random(3 * sequences, prompt, reply);
      const std::clock_t spent = time_to_finish(rig);
      EXPECT_GE(rig.scheduler.statistics().most_sequences_in_step, reply > 2 ? sequences * 3 / 4 : 1);
      return spent;
    };
    EXPECT_LT(cost_of_each(1024, run), kMostGrowth * cost_of_each(64, run)) << "with prompts of " << prompt_tokens;
  }
}

TEST(HostCost, GrowsNoFasterThanTheContext) {
  const auto run = [](int tokens) {
    Rig rig(1, {.pages = 3 * tokens / kPageTokens / 2, .slots = 16});
    const std::vector<TokenId> prompt = rig.random.draw(tokens);
    for (int turn = 0; turn < 2; ++turn) rig.add(rig.random.extend(prompt, 100), 16);
    rig.add_random(1, tokens, 16);
    return time_to_finish(rig);
  };
  EXPECT_LT(cost_of_each(1 << 18, run), kMostGrowth * cost_of_each(1 << 14, run));
}

TEST(HostCost, SequencesThatShareALongPrefixAreNotComparedInPairs) {
  const auto run = [](int sequences) {
    Rig rig(sequences, {.pages = 1024 + 2 * sequences, .slots = 2 * sequences});
    const std::vector<TokenId> document = rig.random.draw(1 << 14);
    rig.add(document, 1);
    rig.finish();
    for (int index = 0; index < sequences; ++index) rig.add(rig.random.extend(document, 8), 2);
    return time_to_finish(rig);
  };
  EXPECT_LT(cost_of_each(1024, run), kMostGrowth * cost_of_each(64, run));
}

}  // namespace
}  // namespace lockstep
