#include <gmock/gmock.h>

#include <atomic>
#include <ctime>
#include <future>
#include <thread>

#include "engine/driver.h"
#include "engine/fake_model.h"
#include "engine/random_tokens.h"

namespace lockstep {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

const EngineOptions kNoDrafts{.speculation = Speculation::kOff};

class OnFakeModel : public testing::Test {
 protected:
  Request request_of(int prompt_tokens, int max_tokens) {
    return {.prompt = random_.draw(prompt_tokens), .seed = ++seed_, .max_tokens = max_tokens};
  }

  FakeOptions machine_;
  RandomTokens random_{7, machine_.facts.vocabulary};
  uint64_t seed_ = 0;
};

using Batching = OnFakeModel;

TEST_F(Batching, Runs256SequencesInOneStep) {
  machine_.facts.max_sequences = machine_.facts.capacity.slots = 256;
  machine_.facts.capacity.pages = 512;
  machine_.facts.max_step_rows = 1024;
  FakeModel model(machine_);
  Driver driver(model);
  std::vector<Request> requests;
  for (int id = 0; id < 300; ++id) driver.add(requests.emplace_back(request_of(4, 20)));
  driver.finish();
  EXPECT_EQ(driver.statistics().most_sequences_in_step, 256);
  for (const int id : {0, 255, 299}) EXPECT_EQ(difference(driver[id], run_alone(model, requests[id])), "");
}

TEST_F(Batching, ALongPromptStallsNeitherAReplyNorAShortPrompt) {
  FakeModel model(machine_);
  Driver driver(model, kNoDrafts);
  const int reply = driver.add(request_of(10, 1000));
  driver.step_until_tokens(reply, 3);
  const int long_prompt = driver.add(request_of(5000, 1));
  driver.step();
  const int short_prompt = driver.add(request_of(20, 1));
  for (int step = 0; !driver.ended(long_prompt); ++step) {
    const int before = driver.tokens_of(reply);
    driver.step();
    ASSERT_EQ(driver.tokens_of(reply), before + 1);
    ASSERT_TRUE(step < 2 || driver.ended(short_prompt));
  }
  EXPECT_GT(driver.statistics().mixed_steps, 30);
  EXPECT_LE(driver.statistics().most_rows_in_step, machine_.facts.max_step_rows / 2 + 1);
}

TEST_F(Batching, HostWorkIsHiddenBehindTheDevicesStep) {
  machine_.host_seconds = 1e-3;
  const auto seconds_per_token = [&](bool overlap) {
    FakeModel model(machine_);
    Driver(model, {.speculation = Speculation::kOff, .overlap_steps = overlap}).run(request_of(1, 200));
    return model.now() / 200;
  };
  const double step = machine_.step_seconds + machine_.row_seconds;
  EXPECT_NEAR(seconds_per_token(true), step, step / 100);
  EXPECT_NEAR(seconds_per_token(false), step + machine_.host_seconds, step / 100);
}

TEST_F(Batching, SamplingIsLaunchedApartOnlyWhileASequenceNeedsItsTokenOnTheHost) {
  FakeModel model(machine_);
  Driver driver(model, kNoDrafts);
  std::vector<Request> requests{request_of(5, 100), request_of(5, 20)};
  requests[0].sampling = {.repetition_penalty = 2, .presence_penalty = 2, .logit_bias = {{3, 1.0F}}};
  requests[1].make_constraint = alternating_parity(machine_.facts.vocabulary, 100);
  for (const Request& request : requests) driver.add(request);
  driver.finish();
  EXPECT_EQ(driver.statistics().overlapped_steps, 99);
  EXPECT_EQ(driver.statistics().steps_sampled_apart, 19);
  for (const int id : {0, 1}) EXPECT_EQ(difference(driver[id], run_alone(model, requests[id])), "");
}

TEST_F(Batching, PenaltiesAddOneTokenToAStepHoweverLongThePromptIs) {
  FakeModel model(machine_);
  Driver driver(model, kNoDrafts);
  Request request = request_of(1000, 50);
  request.sampling.repetition_penalty = 1.2F;
  driver.step_until_tokens(driver.add(request), 10);
  EXPECT_EQ(model.latest_step().counted_tokens, std::vector{drawn_token(0)});
  EXPECT_THAT(model.latest_step().edits, testing::IsEmpty());
}

TEST_F(Batching, ASequenceMayEndBetweenAStepsLayersAndItsOutputs) {
  FakeModel model(machine_);
  Request stopping = request_of(5, 100);
  stopping.sampling.logit_bias = {{0, 100.0F}};
  stopping.make_constraint = alternating_parity(machine_.facts.vocabulary, 10);
  const Request bystander = request_of(5, 30);
  for (const bool has_company : {false, true}) {
    Driver driver(model, kNoDrafts);
    driver.add(stopping);
    if (has_company) driver.add(bystander);
    driver.finish();
    // Eleven tokens, and the row of the last, which was launched before the host knew that it ends the reply.
    EXPECT_EQ(driver.statistics().computed_tokens, 5 + 11 + (has_company ? 5 + 29 : 0));
    EXPECT_EQ(difference(driver[0], run_alone(model, stopping)), "");
    if (has_company) {
      EXPECT_EQ(difference(driver[1], run_alone(model, bystander)), "");
    }
  }
}

TEST_F(Batching, AdmissionCountsRecurrentState) {
  machine_.facts.capacity.slots = 3;
  FakeModel model(machine_);
  Driver driver(model);
  for (int id = 0; id < 8; ++id) driver.add(request_of(10, 10));
  driver.finish();
  EXPECT_EQ(driver.statistics().most_sequences_in_step, 3);
  EXPECT_EQ(driver.statistics().generated_tokens, 80);
}

TEST_F(Batching, UnderPressureTheYoungestIsPreemptedAndComputedAgain) {
  machine_.facts.capacity.pages = 6;
  FakeModel model(machine_);
  Driver driver(model);
  const std::vector<Request> requests{request_of(20, 300), request_of(20, 300)};
  for (const Request& request : requests) driver.add(request);
  driver.step_until_tokens(0, 300);
  EXPECT_LT(driver.tokens_of(1), 200);
  driver.finish();
  EXPECT_EQ(driver.statistics().preemptions, 1);
  for (const int id : {0, 1}) EXPECT_EQ(difference(driver[id], run_alone(model, requests[id])), "");
}

TEST_F(Batching, CancellingFreesEverythingAtOnceInPrefillAndInDecode) {
  FakeModel model(machine_);
  for (const int prompt_tokens : {10, 3000}) {
    Driver driver(model);
    const int id = driver.add(request_of(prompt_tokens, 1000));
    for (int step = 0; step < 5; ++step) driver.step();
    const EngineStatistics before = driver.statistics();
    ASSERT_GT(before.used_pages * before.used_slots, 0);
    driver.scheduler().cancel(id);
    EXPECT_EQ(driver.statistics().used_pages + driver.statistics().used_slots, 0);
    driver.finish();
    EXPECT_EQ(driver[id].replies[0].finish, FinishReason::kCancelled);
    EXPECT_EQ(driver.statistics().steps, before.steps);
  }
}

TEST_F(Batching, CancellingALongQueueTakesAboutLinearTime) {
  FakeModel model(machine_);
  const auto cost = [&](int requests, bool newest_first) {
    Driver driver(model);
    const std::clock_t start = std::clock();
    for (int id = 0; id < requests; ++id) driver.add(request_of(4, 4));
    for (int done = 0; done < requests; ++done) driver.scheduler().cancel(newest_first ? requests - 1 - done : done);
    const std::clock_t spent = std::clock() - start;
    EXPECT_TRUE(driver.scheduler().idle());
    EXPECT_EQ(driver.statistics().finished_requests, requests);
    return spent;
  };
  // Quadratic work would cost a hundred times as much.
  for (const bool newest_first : {false, true}) EXPECT_LT(cost(50'000, newest_first), 35 * cost(5'000, newest_first));
}

TEST_F(Batching, AReplyEndsWhereTheContextDoesAndALongerPromptIsRefused) {
  machine_.facts.context = 100;
  FakeModel model(machine_);
  const Reply reply = run_alone(model, request_of(90, 32000)).replies[0];
  EXPECT_EQ(reply.tokens.size(), 10);
  EXPECT_EQ(reply.finish, FinishReason::kLength);
  EXPECT_THAT([&] { run_alone(model, request_of(101, 1)); },
              ThrowsMessage<ContextOverflow>(HasSubstr("101 tokens, but the maximum context length is 100")));
}

TEST_F(Batching, AConstraintHoldsUnderDrafts) {
  FakeModel model(machine_);
  Request request = request_of(10, 200);
  request.sampling.logit_bias = {{0, 100.0F}};
  request.make_constraint = alternating_parity(machine_.facts.vocabulary, 40);
  Driver driver(model, {.draft_length = 4});
  const Reply& reply = driver.run(request).replies[0];
  EXPECT_EQ(reply.finish, FinishReason::kStop);
  ASSERT_EQ(reply.tokens.size(), 41);
  for (int index = 0; index <= 40; ++index) EXPECT_EQ(reply.tokens[index].id % 2, index % 2);
  EXPECT_GT(driver.statistics().accepted_draft_tokens, 0);
}

TEST_F(Batching, PenaltiesAndBiasFollowTheirDefinitionsUnderDrafts) {
  FakeModel model(machine_);
  Request request = request_of(20, 150);
  const TokenId biased = request.prompt[0];
  request.sampling = {.temperature = 0,
                      .repetition_penalty = 1.5F,
                      .frequency_penalty = 0.25F,
                      .presence_penalty = 0.5F,
                      .logit_bias = {{biased, 1.0F}, {47, 2.0F}, {biased, 1.0F}}};
  Driver driver(model, {.draft_length = 4});
  std::vector<TokenId> text = request.prompt;
  for (const OutputToken& drawn : driver.run(request).replies[0].tokens) {
    std::vector<float> logits = model.logits_after(text);  // none is negative
    for (TokenId token = 0; token < length(logits); ++token) {
      const auto uses = static_cast<float>(std::count(text.begin() + 20, text.end(), token));
      if (std::count(text.begin(), text.end(), token) > 0) logits[token] /= 1.5F;
      logits[token] += (token == biased ? 2.0F : 0) + (token == 47 ? 2.0F : 0) - (uses > 0 ? uses / 4 + 0.5F : 0);
    }
    ASSERT_EQ(drawn.id, std::max_element(logits.begin(), logits.end()) - logits.begin()) << "at " << text.size();
    text.push_back(drawn.id);
  }
  EXPECT_GT(driver.statistics().accepted_draft_tokens, 20);
}

using Caching = OnFakeModel;

TEST_F(Caching, SaltsKeepTenantsApart) {
  FakeModel model(machine_);
  Driver driver(model);
  Request request = request_of(500, 5);
  std::vector<int> cached;
  for (const char* salt : {"a", "b", "", "a", "b", ""}) {
    request.cache_salt = salt;
    cached.push_back(driver.run(request).cached_tokens);
  }
  EXPECT_EQ(cached, (std::vector{0, 0, 0, 499, 499, 499}));
}

TEST_F(Caching, SamplesOfOnePromptShareItsPrefillEvenWithoutTheCache) {
  FakeModel model(machine_);
  Request request = request_of(1000, 20);
  request.choices = 16;
  for (const EngineOptions& options : {kNoDrafts, kNothingShared}) {
    Driver driver(model, options);
    const Completion& completion = driver.run(request);
    EXPECT_LE(driver.statistics().computed_tokens, 1000 + 16 * 20);
    EXPECT_EQ(driver.statistics().most_sequences_in_step, 16);
    EXPECT_NE(ids_of(completion.replies[0]), ids_of(completion.replies[1]));
  }
}

TEST_F(Caching, RequestsThatArriveTogetherShareTheirSystemPrompt) {
  FakeModel model(machine_);
  const std::vector<TokenId> system = random_.draw(1500);
  for (const int own_tokens : {100, 0}) {
    Driver driver(model, kNoDrafts);
    for (int id = 0; id < 16; ++id) driver.add({.prompt = random_.extend(system, own_tokens), .max_tokens = 5});
    driver.finish();
    EXPECT_LE(driver.statistics().computed_tokens, 1500 + 16 * (own_tokens + 5));
  }
}

TEST_F(Caching, GeneratedTokensAreReused) {
  FakeModel model(machine_);
  Driver driver(model);
  const Request first = request_of(100, 150);
  const std::vector<TokenId> turn = joined(first.prompt, ids_of(driver.run(first).replies[0]));
  EXPECT_GE(driver.run({.prompt = random_.extend(turn, 30), .max_tokens = 1}).cached_tokens, 249);
}

TEST_F(Caching, ABranchInsideALongPromptResumesAtAnIntervalAndThenAtTheBranch) {
  FakeModel model(machine_);
  Driver driver(model, {.checkpoint_interval = 1024});
  Request request = request_of(4000, 1);
  driver.run(request);
  request.prompt.resize(2500);
  EXPECT_EQ(driver.run({.prompt = joined(request.prompt, std::vector(500, 1)), .max_tokens = 1}).cached_tokens, 2048);
  EXPECT_GE(driver.run({.prompt = joined(request.prompt, std::vector(500, 2)), .max_tokens = 1}).cached_tokens, 2500);
}

TEST_F(Caching, TheLeastRecentlyUsedPrefixIsEvicted) {
  machine_.facts.capacity.pages = 10;
  FakeModel model(machine_);
  Driver driver(model);
  const std::vector<Request> requests{request_of(250, 1), request_of(250, 1), request_of(250, 1)};
  for (const int index : {0, 1, 0, 2}) driver.run(requests[index]);
  EXPECT_EQ(driver.run(requests[0]).cached_tokens, 249);
  EXPECT_EQ(driver.run(requests[1]).cached_tokens, 0);
}

TEST_F(Caching, TheHostTierKeepsWhatLeavesTheDevice) {
  for (const bool has_tier : {false, true}) {
    machine_.facts.capacity = {
        .pages = 18, .slots = 2, .host_pages = has_tier ? 80 : 0, .host_slots = has_tier ? 8 : 0};
    FakeModel model(machine_);
    Driver driver(model);
    const Request request = request_of(1000, 10);
    const Completion& cold = driver.run(request);
    for (int other = 0; other < 3; ++other) driver.run(request_of(1000, 10));
    const Completion& again = driver.run(request);
    EXPECT_EQ(again.cached_tokens, has_tier ? 999 : 0);
    EXPECT_EQ(driver.statistics().host_tier_loads, has_tier ? 16 + 1 : 0);
    EXPECT_EQ(difference(again, cold), "");
  }
}

TEST_F(Caching, ALongConversationOutlivesAnAbortAnotherChatAndDroppedReasoning) {
  machine_.facts.context = 32768;
  machine_.facts.capacity = {.pages = 520, .slots = 8};
  FakeModel model(machine_);
  Driver driver(model);
  Request first = request_of(30000, 1000);
  driver.step_until_tokens(driver.add(first), 50);
  driver.scheduler().cancel(0);
  driver.run(request_of(200, 50));

  first.prompt.resize(30000 - 2);  // The template no longer opens the earlier reply's reasoning.
  const Request second{.prompt = random_.extend(first.prompt, 100), .max_tokens = 8};
  const Completion& warm = driver.run(second);
  EXPECT_GE(warm.cached_tokens, 30000 - 2);
  EXPECT_EQ(difference(warm, run_alone(model, second)), "");
}

using Threaded = OnFakeModel;

TEST_F(Threaded, CallersOnManyThreadsEachGetWhatTheyWouldAlone) {
  FakeModel model(machine_);
  FakeModel idle_model(machine_);
  Engine engine(model, {});
  std::vector<std::pair<Request, std::future<Completion>>> calls;
  for (int caller = 0; caller < 12; ++caller) {
    const Request request = request_of(50 + 20 * caller, 100);
    calls.emplace_back(request, std::async(std::launch::async, [&engine, request] {
                         engine.cancel(engine.submit(request, [](Event&& /*event*/) {}));
                         return complete(engine, request);
                       }));
  }
  for (auto& [request, call] : calls) EXPECT_EQ(difference(call.get(), run_alone(idle_model, request)), "");
  engine.drain();
  EXPECT_EQ(engine.statistics().finished_requests, 24);
  EXPECT_THROW(complete(engine, request_of(1, 1)), EngineBusy);
}

TEST_F(Threaded, AFullQueueRefusesAndDestructionCancels) {
  machine_.facts.max_sequences = 1;
  FakeModel model(machine_);
  std::promise<void> release;
  std::atomic<int> endings = 0;
  const EventSink sink = [&, released = release.get_future().share()](Event&& event) {
    released.wait();
    endings += event.finish == FinishReason::kNone ? 0 : 1;
  };
  {
    Engine engine(model, {.queue_limit = 2});
    for (int accepted = 0; accepted < 3; ++accepted) engine.submit(request_of(5, 8000), sink);
    EXPECT_THROW(engine.submit(request_of(5, 8000), sink), EngineBusy);
    release.set_value();
  }
  EXPECT_EQ(endings, 3);
}

TEST_F(Threaded, AFailedStepEndsItsRequestsAndLaterOnesAreServed) {
  FakeModel model(machine_);
  const Request request = request_of(100, 10);
  const Completion alone = run_alone(model, request);
  model.fail_next_step();
  Engine engine(model, {});
  EXPECT_THAT([&] { complete(engine, request); }, ThrowsMessage<Error>(HasSubstr("the step failed")));
  EXPECT_EQ(difference(complete(engine, request), alone), "");
}

}  // namespace
}  // namespace lockstep
