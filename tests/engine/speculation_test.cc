// The policy for drafting, on the fake model's simulated clock.
#include <gtest/gtest.h>

#include "engine/driver.h"
#include "engine/fake_model.h"
#include "engine/random_tokens.h"

namespace lockstep {
namespace {

struct Workload {
  int sequences = 1;
  int prompt_tokens = 200;
  int reply_tokens = 256;
  int rounds = 1;
  float temperature = 0;
};

struct Outcome {
  double speed_up = 0;
  EngineStatistics seen;
};

double seconds_for(Driver& driver, const FakeModel& model, const Workload& work, int seed = 0) {
  const double start = model.now();
  RandomTokens random(seed, model.facts().vocabulary);
  for (int round = 0; round < work.rounds; ++round) {
    for (int sequence = 0; sequence < work.sequences; ++sequence) {
      driver.add({.prompt = random.draw(work.prompt_tokens),
                  .sampling = {.temperature = work.temperature},
                  .seed = static_cast<uint64_t>(sequence),
                  .max_tokens = work.reply_tokens});
    }
    driver.finish();
  }
  return model.now() - start;
}

Outcome speculate(const FakeOptions& machine, const Workload& work, const EngineOptions& options = {}) {
  FakeModel model(machine);
  const SecondsClock clock = [&] { return model.now(); };
  Driver plain(model, {.speculation = Speculation::kOff}, clock);
  const double plain_seconds = seconds_for(plain, model, work);
  Driver drafting(model, options, clock);
  const double speed_up = plain_seconds / seconds_for(drafting, model, work);
  return {speed_up, drafting.statistics()};
}

FakeOptions processor() {
  return {.step_seconds = 20e-3, .row_seconds = 8e-3, .head_seconds = 6e-3, .host_seconds = 10e-6};
}

TEST(Speculation, CostsAtMostThreePercentWhereDraftsMiss) {
  for (FakeOptions machine : {FakeOptions{}, processor()}) {
    machine.predictability = machine.head_accuracy = 0;
    for (const bool has_head : {false, true}) {
      machine.facts.has_draft_head = has_head;
      for (const Workload& work : {Workload{}, Workload{.sequences = 4}, Workload{.sequences = 32, .prompt_tokens = 20},
                                   Workload{.reply_tokens = 16, .rounds = 20}}) {
        EXPECT_GE(speculate(machine, work).speed_up, 0.97)
            << work.sequences << " x " << work.reply_tokens << ", head " << has_head << ", " << machine.step_seconds;
      }
    }
    EXPECT_LT(speculate(machine, {}, {.draft_length = 3}).speed_up, 0.8) << "the control, which does not adapt";
  }
}

TEST(Speculation, TheHeadPaysForGreedyAndSampledRequestsAlike) {
  for (const float temperature : {0.0F, 1.0F}) {
    EXPECT_GT(speculate({.predictability = 0}, {.temperature = temperature}).speed_up, 1.5) << temperature;
  }
}

TEST(Speculation, APerfectHeadHasEveryDraftAccepted) {
  const Workload work{.sequences = 5, .temperature = 1};
  const Outcome outcome = speculate({.head_accuracy = 1}, work, {.speculation = Speculation::kMtp});
  EXPECT_EQ(outcome.seen.longest_draft, kMaxTentative);
  EXPECT_EQ(outcome.seen.accepted_draft_tokens, outcome.seen.drafted_tokens);
}

TEST(Speculation, LookupPaysOnTextThatRepeats) {
  EXPECT_GT(speculate({.predictability = 1}, {}, {.speculation = Speculation::kNgram}).speed_up, 2);
}

TEST(Speculation, DraftsShortenAsAcceptanceFallsAndAsLoadRises) {
  const auto drafts_per_step = [](double accuracy, int sequences) {
    const FakeOptions machine{.predictability = 0, .head_accuracy = accuracy, .row_seconds = 200e-6};
    const Outcome outcome = speculate(machine, {.sequences = sequences, .prompt_tokens = 8});
    EXPECT_GE(outcome.speed_up, 0.97);
    const EngineStatistics& seen = outcome.seen;
    return static_cast<double>(seen.drafted_tokens) /
           static_cast<double>(seen.generated_tokens - seen.accepted_draft_tokens);
  };
  EXPECT_GT(drafts_per_step(0.9, 1), 2 * drafts_per_step(0.5, 1));
  EXPECT_GT(drafts_per_step(0.7, 1), 2 * drafts_per_step(0.7, 32));
}

TEST(Speculation, AHeadThatWasGivenUpIsUsedAgainOnceItHits) {
  FakeModel model({.predictability = 0, .head_accuracy = 0});
  Driver driver(model, {}, [&] { return model.now(); });
  const double missing = seconds_for(driver, model, {.rounds = 4}, 1);
  model.options().head_accuracy = 0.9;
  seconds_for(driver, model, {.rounds = 8}, 2);
  EXPECT_GT(missing / seconds_for(driver, model, {.rounds = 4}, 3), 1.5);
}

}  // namespace
}  // namespace lockstep
