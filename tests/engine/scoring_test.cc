// What scored prompts cost when they share a prefix, as the choices of an eval's question do.
#include <gtest/gtest.h>

#include "engine/driver.h"
#include "engine/fake_model.h"
#include "engine/random_tokens.h"

namespace lockstep {
namespace {

constexpr int kContext = 700;

enum class Arrival : uint8_t { kTogether, kStaggered, kInTurn };

FakeOptions machine(bool has_pages, bool has_slots, int step_rows = 256) {
  FakeOptions options;
  options.facts.has_pages = has_pages;
  options.facts.has_slots = has_slots;
  options.facts.has_draft_head = false;
  options.facts.max_step_rows = step_rows;
  return options;
}

// As lm-eval sends it.
Request scored(std::vector<TokenId> prompt) {
  return {.prompt = std::move(prompt), .max_tokens = 1, .top_logprobs = 1, .score_prompt = true};
}

// Returns the tokens that it took.
int64_t run_as_if_alone(FakeModel& model, const std::vector<Request>& requests, Arrival arrival, bool overlap = true) {
  Driver driver(model, {.speculation = Speculation::kOff, .overlap_steps = overlap});
  for (const Request& request : requests) {
    driver.add(request);
    if (arrival == Arrival::kStaggered) driver.step();
    if (arrival == Arrival::kInTurn) driver.finish();
  }
  driver.finish();
  for (int id = 0; id < length(requests); ++id) {
    EXPECT_EQ(difference(driver[id], run_alone(model, requests[id])), "") << "request " << id;
  }
  return driver.statistics().computed_tokens;
}

class Scoring : public testing::TestWithParam<std::tuple<std::pair<bool, bool>, bool, Arrival>> {
 protected:
  int64_t run(const std::vector<Request>& requests) {
    const auto [cache, like_a_gpu, arrival] = GetParam();
    FakeModel model(machine(cache.first, cache.second, like_a_gpu ? 8192 : 256));
    return run_as_if_alone(model, requests, arrival, like_a_gpu);
  }
  // A slot resumes only at a checkpoint, and the first choice can only guess where the next will branch off.
  static bool guesses() { return std::get<0>(GetParam()).second && std::get<2>(GetParam()) != Arrival::kTogether; }

  RandomTokens random_{1, 48};
};

TEST_P(Scoring, FourChoicesCostOnePromptAndTheChoices) {
  for (const int choice : {1, 5, 20, 100}) {
    const std::vector<TokenId> context = random_.draw(kContext);
    std::vector<Request> requests;
    for (TokenId first = 0; first < 4; ++first) {
      requests.push_back(scored(random_.extend(joined(context, {first}), choice - 1)));
    }
    const int fewest = kContext + 4 * choice + 3;
    EXPECT_LE(run(requests), fewest + (guesses() ? 3 * 32 : 0)) << choice << " tokens in a choice";
  }
}

TEST_P(Scoring, QuestionsShareTheirExamplesInWhateverOrderTheyCome) {
  constexpr int kQuestions = 5;
  constexpr int kQuestion = 100;
  const std::vector<TokenId> examples = random_.draw(kContext);
  std::vector<std::vector<TokenId>> questions;
  for (TokenId first = 0; first < kQuestions; ++first) {
    questions.push_back(random_.extend(joined(examples, {first}), kQuestion - 1));
  }
  std::vector<Request> requests;
  for (TokenId choice = 0; choice < 4; ++choice) {
    for (const auto& question : questions) requests.push_back(scored(joined(question, {choice})));
  }
  // Less than a page is not worth waiting for.
  EXPECT_LE(run(requests), kContext + kQuestions * (kQuestion + 4 * 2 + kPageTokens));
}

INSTANTIATE_TEST_SUITE_P(
    , Scoring,
    testing::Combine(testing::Values(std::pair{true, false}, std::pair{true, true}, std::pair{false, true}),
                     testing::Bool(), testing::Values(Arrival::kTogether, Arrival::kStaggered, Arrival::kInTurn)));

TEST(RecordedScores, ServeNoOtherSaltAdapterImageOrWidth) {
  FakeModel model(machine(true, false));
  const Request first = scored(RandomTokens(1, 48).draw(300));
  const std::vector<std::function<void(Request&)>> changes{
      [](Request& request) { request.cache_salt = "other"; },
      [](Request& request) { request.adapter = fake_adapter(1); }, [](Request& request) { request.top_logprobs = 5; },
      [](Request& request) { request.keep_logits_every = 7; },
      [](Request& request) { request.spans = {made_up_image(0, 0, 2, 2, 4)}; }};
  for (const Arrival arrival : {Arrival::kTogether, Arrival::kInTurn}) {
    EXPECT_EQ(run_as_if_alone(model, {first, first}, arrival), 301);
    for (const auto& change : changes) {
      Request second = first;
      change(second);
      EXPECT_EQ(run_as_if_alone(model, {first, second}, arrival), 600);
    }
  }
}

TEST(RecordedScores, DoNotOutliveTheWeights) {
  for (const int steps_before : {2, 20}) {
    FakeModel model(machine(true, true));
    Driver driver(model);
    const Request request = scored(RandomTokens(1, 48).draw(1000));
    driver.add(request);
    for (int step = 0; step < steps_before; ++step) driver.step();
    driver.scheduler().change_weights([&] { ++model.options().weights; });
    driver.finish();
    const Completion& after = driver.run(request);
    EXPECT_EQ(difference(after, run_alone(model, request)), "");
    EXPECT_NE(difference(after, driver[0]), "");
  }
}

TEST(RecordedScores, AreNotKeptWithoutThePrefixCache) {
  FakeModel model(machine(true, false));
  Driver driver(model, {.prefix_cache = false});
  const Request request = scored(RandomTokens(1, 48).draw(300));
  for (int round = 0; round < 2; ++round) driver.run(request);
  EXPECT_EQ(driver.statistics().computed_tokens, 600);
}

TEST(RecordedScores, AWaitingChoiceHoldsUpNoOtherPromptAndOutlastsTheOneThatItFollows) {
  FakeModel model(machine(true, true));
  Driver driver(model);
  RandomTokens random(1, 48);
  const std::vector<TokenId> context = random.draw(kContext);
  const Request second = scored(random.extend(context, 3));
  driver.add(scored(random.extend(context, 3)));
  driver.add(second);
  driver.step_until_tokens(driver.add({.prompt = random.draw(10), .max_tokens = 1}), 1);
  EXPECT_FALSE(driver.ended(0));
  EXPECT_TRUE(driver[1].prompt_scores.empty());
  driver.scheduler().cancel(0);
  driver.finish();
  EXPECT_EQ(difference(driver[1], run_alone(model, second)), "");
}

}  // namespace
}  // namespace lockstep
