// Tenants share the queue, the places in the batch, the rows for prompts and the pages.
#include <gmock/gmock.h>

#include <future>

#include "engine/driver.h"
#include "engine/fake_model.h"
#include "engine/random_tokens.h"

namespace lockstep {
namespace {

const EngineOptions kNoDrafts{.speculation = Speculation::kOff};

class Fairness : public testing::Test {
 protected:
  Request request_of(int tenant, int prompt_tokens, int max_tokens) {
    return {.prompt = random_.draw(prompt_tokens), .seed = ++seed_, .max_tokens = max_tokens, .tenant = tenant};
  }

  std::vector<int> add_many(Driver& driver, int count, int tenant, int prompt_tokens, int max_tokens) {
    std::vector<int> ids(count);
    for (int& id : ids) id = driver.add(request_of(tenant, prompt_tokens, max_tokens));
    return ids;
  }

  static void take_steps(Driver& driver, int steps) {
    for (int step = 0; step < steps; ++step) driver.step();
  }

  static int64_t steps_until_first_token(Driver& driver, int id) {
    const int64_t before = driver.statistics().steps;
    driver.step_until_tokens(id, 1);
    return driver.statistics().steps - before;
  }

  static int count_advancing(Driver& driver, const std::vector<int>& ids) {
    std::map<int, int> before;
    for (const int id : ids) before[id] = driver.tokens_of(id);
    take_steps(driver, 3);
    return static_cast<int>(
        std::count_if(ids.begin(), ids.end(), [&](int id) { return driver.tokens_of(id) > before[id]; }));
  }

  FakeOptions machine_;
  RandomTokens random_{7, machine_.facts.vocabulary};
  uint64_t seed_ = 0;
};

TEST_F(Fairness, LongRepliesGiveUpHalfThePlacesAtOnceAndGetThemBack) {
  FakeModel model(machine_);
  Driver driver(model, kNoDrafts);
  const std::vector<int> first = add_many(driver, 2048, 0, 4, 300);
  take_steps(driver, 5);
  EXPECT_EQ(count_advancing(driver, first), 32);

  const std::vector<int> second = add_many(driver, 100, 1, 4, 300);
  EXPECT_LE(steps_until_first_token(driver, second[15]), 2);
  EXPECT_EQ(count_advancing(driver, first), 16);
  EXPECT_EQ(count_advancing(driver, second), 16);
  EXPECT_EQ(driver.statistics().preemptions, 16);

  for (const int id : second) driver.scheduler().cancel(id);
  take_steps(driver, 3);
  EXPECT_EQ(count_advancing(driver, {first.begin(), first.begin() + 32}), 32);
}

TEST_F(Fairness, TheChoicesOfOneRequestCountAsSequences) {
  FakeModel model(machine_);
  Driver driver(model, kNoDrafts);
  Request many = request_of(0, 100, 300);
  many.choices = kMaxChoices;
  driver.add(many);
  take_steps(driver, 10);
  EXPECT_LE(steps_until_first_token(driver, driver.add(request_of(1, 10, 5))), 2);
}

TEST_F(Fairness, PromptsShareTheRowsOfAStep) {
  FakeModel model(machine_);
  Driver driver(model, kNoDrafts);
  add_many(driver, 10, 0, 5000, 1);
  take_steps(driver, 2);
  const EngineStatistics before = driver.statistics();
  const int64_t steps = steps_until_first_token(driver, driver.add(request_of(1, 1280, 1)));
  EXPECT_LE(steps, 1280 / (machine_.facts.max_step_rows / 2) + 1);
  EXPECT_EQ(driver.statistics().computed_tokens - before.computed_tokens, steps * machine_.facts.max_step_rows);
}

TEST_F(Fairness, ATenantThatFillsTheCacheGivesUpHalfThePages) {
  machine_.facts.capacity.pages = 64;
  FakeModel model(machine_);
  Driver driver(model, kNoDrafts);
  const std::vector<int> first = add_many(driver, 20, 0, 330, 2000);
  take_steps(driver, 30);
  EXPECT_EQ(count_advancing(driver, first), 9);
  const std::vector<int> second = add_many(driver, 20, 1, 330, 2000);
  take_steps(driver, 15);
  EXPECT_GE(count_advancing(driver, second), 4);
  EXPECT_GE(count_advancing(driver, first), 4);
}

TEST_F(Fairness, WhenPagesRunOutTheLargestHolderGivesWayAndSharedPagesCountOnce) {
  machine_.facts.capacity.pages = 64;
  FakeModel model(machine_);
  Driver driver(model, kNoDrafts);
  const std::vector<int> large = add_many(driver, 4, 0, 580, 400);
  take_steps(driver, 20);
  Request sharing = request_of(1, 640, 250);
  sharing.choices = 4;
  const int id = driver.add(sharing);
  driver.step_until_tokens(id, 250);
  EXPECT_GT(driver.statistics().preemptions, 0);
  EXPECT_GE(driver[id].replies[3].tokens.size(), 248);
}

TEST_F(Fairness, TenantsTakeTurnsWhenOnlyOneSequenceFits) {
  for (const bool short_of_pages : {false, true}) {
    for (const bool prefix_cache : {false, true}) {
      machine_.facts.max_sequences = short_of_pages ? 8 : 1;
      machine_.facts.capacity.pages = short_of_pages ? 20 : 256;
      FakeModel model(machine_);
      Driver driver(model, {.prefix_cache = prefix_cache, .speculation = Speculation::kOff});
      const std::vector<Request> requests{request_of(0, 700, 500), request_of(1, 700, 500), request_of(2, 700, 500)};
      for (const Request& request : requests) driver.add(request);
      EXPECT_LE(steps_until_first_token(driver, 2), 60);
      driver.step_until_tokens(0, 500);
      EXPECT_GT(std::min(driver.tokens_of(1), driver.tokens_of(2)), 350);
      driver.finish();
      // Turns grow with what is lost between them, so at most every other step computes something again.
      EXPECT_LT(driver.statistics().steps, 2 * 3 * 500);
      for (const int id : {0, 1, 2}) EXPECT_EQ(difference(driver[id], run_alone(model, requests[id])), "");
    }
  }
}

TEST_F(Fairness, ALongPromptInTheOnlyPlaceGivesWayAndLosesNothing) {
  machine_.facts.max_sequences = 1;
  FakeModel model(machine_);
  Driver driver(model, kNoDrafts);
  driver.add(request_of(0, 8000, 1));
  driver.step();
  EXPECT_LE(steps_until_first_token(driver, driver.add(request_of(1, 10, 1))), 10);
  driver.finish();
  EXPECT_EQ(driver.statistics().computed_tokens, 8010);
}

TEST_F(Fairness, AFullQueueStillTakesAnotherTenantsShare) {
  machine_.facts.max_sequences = 1;
  FakeModel model(machine_);
  std::promise<void> stalled;
  std::promise<void> release;
  Engine engine(model, {.queue_limit = 8});
  engine.submit(request_of(0, 5, 8000), [&, first = true](Event&& /*event*/) mutable {
    if (!std::exchange(first, false)) return;
    stalled.set_value();
    release.get_future().wait();
  });
  stalled.get_future().wait();
  const auto count_accepted = [&](int tenant) {
    int accepted = 0;
    try {
      for (; accepted < 100; ++accepted) engine.submit(request_of(tenant, 5, 5), [](Event&& /*event*/) {});
    } catch (const EngineBusy&) {
      return accepted;
    }
    return -1;
  };
  EXPECT_EQ(count_accepted(0), 8);
  EXPECT_EQ(count_accepted(1), 4);
  EXPECT_EQ(count_accepted(2), 3);
  EXPECT_EQ(count_accepted(0), 0);
  release.set_value();
}

}  // namespace
}  // namespace lockstep
