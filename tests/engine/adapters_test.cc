// More adapters than the executor has slots for.
#include <gmock/gmock.h>

#include "engine/driver.h"
#include "engine/fake_model.h"
#include "engine/random_tokens.h"

namespace lockstep {
namespace {

class AdapterTurns : public testing::Test {
 protected:
  AdapterTurns() { machine_.facts.adapters = 1; }

  Request request_of(int adapter, int max_tokens = 20, int tenant = 0) {
    return {.prompt = random_.draw(10), .max_tokens = max_tokens, .tenant = tenant, .adapter = fake_adapter(adapter)};
  }

  FakeOptions machine_;
  RandomTokens random_{7, machine_.facts.vocabulary};
};

TEST_F(AdapterTurns, AQueueOfAlternatingAdaptersRunsAsOneBatchForEach) {
  FakeModel model(machine_);
  FakeModel idle_model(machine_);
  Driver driver(model);
  std::vector<Request> requests;
  for (int index = 0; index < 18; ++index) driver.add(requests.emplace_back(request_of(1 + index % 3)));
  driver.finish();
  EXPECT_EQ(driver.statistics().adapter_loads, 3);
  EXPECT_EQ(driver.statistics().most_sequences_in_step, 6);
  for (int index = 0; index < length(requests); ++index) {
    EXPECT_EQ(difference(driver[index], run_alone(idle_model, requests[index])), "");
  }
}

TEST_F(AdapterTurns, TheBaseModelNeverWaitsForASlot) {
  FakeModel model(machine_);
  Driver driver(model);
  const int holder = driver.add(request_of(1, 200));
  const int waiter = driver.add(request_of(2));
  driver.step_until_tokens(driver.add(request_of(0)), 20);
  EXPECT_FALSE(driver.ended(holder));
  EXPECT_EQ(driver.tokens_of(waiter), 0);
}

TEST_F(AdapterTurns, ASteadyStreamForOneAdapterDoesNotStarveAnother) {
  for (const int tenant : {0, 1}) {
    FakeModel model(machine_);
    Driver driver(model, {.speculation = Speculation::kOff});
    driver.step_until_tokens(driver.add(request_of(1)), 1);
    const int waiter = driver.add(request_of(2, 5, tenant));
    for (int step = 0; step < 60; ++step) {
      driver.step();
      if (step % 4 == 0) driver.add(request_of(1));
    }
    EXPECT_TRUE(driver.ended(waiter));
    driver.finish();
  }
}

TEST_F(AdapterTurns, ACancelledWaiterHoldsNobodyUp) {
  FakeModel model(machine_);
  Driver driver(model);
  const int holder = driver.add(request_of(1, 400));
  const int waiter = driver.add(request_of(2));
  driver.step_until_tokens(holder, 3);
  driver.scheduler().cancel(waiter);
  driver.step_until_tokens(holder, 20);
  driver.step_until_tokens(driver.add(request_of(1)), 20);
  EXPECT_FALSE(driver.ended(holder));
}

TEST_F(AdapterTurns, ThePrefixCacheGoesByContentAndNotBySlot) {
  FakeModel model(machine_);
  Driver driver(model);
  Request request = request_of(1);
  driver.run(request);
  request.adapter = fake_adapter(2);
  EXPECT_EQ(driver.run(request).cached_tokens, 0);
  request.adapter = fake_adapter(1);
  EXPECT_GT(driver.run(request).cached_tokens, 0);
}

TEST_F(AdapterTurns, SlotsAreFilledAgainAfterTheWeightsChange) {
  FakeModel model(machine_);
  FakeModel idle_model(machine_);
  Driver driver(model);
  const Request request = request_of(1);
  driver.step_until_tokens(driver.add(request), 5);
  driver.scheduler().change_weights([&] { model.load_adapter(1, *fake_adapter(9)); });
  driver.finish();
  EXPECT_EQ(difference(driver[0], run_alone(idle_model, request)), "");
}

TEST_F(AdapterTurns, AModelWithoutSlotsRefusesAnAdapter) {
  machine_.facts.adapters = machine_.facts.adapter_rank = 0;
  FakeModel model(machine_);
  Driver driver(model);
  EXPECT_THAT([&] { driver.add(request_of(1)); }, testing::ThrowsMessage<UsageError>(testing::HasSubstr("rank 1")));
}

}  // namespace
}  // namespace lockstep
