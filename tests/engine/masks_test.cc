// Constraints that are slow or go wrong: first in the fake model's time, then on the engine's real threads.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <future>
#include <mutex>
#include <set>
#include <thread>

#include "engine/driver.h"
#include "engine/fake_model.h"
#include "engine/timed_masks.h"

namespace lockstep {
namespace {

using testing::HasSubstr;

constexpr int kVocabulary = 48;
const EngineOptions kNoDrafts{.speculation = Speculation::kOff};

Request plain(int tokens) { return {.prompt = {5, 9, 2}, .seed = 1, .max_tokens = tokens}; }

// The bias ends its reasoning at once, so that every token has a mask.
Request constrained(int tokens) {
  return {.prompt = {7, 7},
          .sampling = {.presence_penalty = 1, .logit_bias = {{0, 10.0F}}},
          .max_tokens = tokens,
          .make_constraint = alternating_parity(kVocabulary, 1000)};
}

struct Timed {
  Timed(const EngineOptions& options, double mask_seconds)
      : masks(model, [=](const MaskJob& job) { return job.request() == 0 ? mask_seconds : 1e-4; }),
        driver(
            model, options, [this] { return model.now(); }, &masks) {}

  double seconds_until_ended(int id) {
    while (!driver.ended(id)) driver.step();
    return model.now();
  }

  FakeModel model;
  TimedMasks masks;
  Driver driver;
};

double seconds_alone(const EngineOptions& options, const Request& request, double mask_seconds = 0) {
  Timed timed(options, mask_seconds);
  return timed.seconds_until_ended(timed.driver.add(request));
}

TEST(Masks, ALoneConstrainedReplyRunsAtThePlainRate) {
  for (const bool overlap : {true, false}) {
    const EngineOptions options{.speculation = Speculation::kOff, .overlap_steps = overlap};
    // Without overlap, the fake model charges the host's time for each of a step's two launches.
    EXPECT_LT(seconds_alone(options, constrained(200), 1e-3),
              seconds_alone(options, plain(200)) * (overlap ? 1.01 : 1.05));
  }
}

TEST(Masks, ALoneReplyWaitsForAMaskThatIsOnlyALittleLate) {
  for (const auto& [mask_seconds, late] : {std::pair(0.02, 0), std::pair(1.0, 10)}) {
    Timed timed(kNoDrafts, mask_seconds);
    timed.seconds_until_ended(timed.driver.add(constrained(10)));
    EXPECT_EQ(timed.driver.statistics().late_masks, late);
  }
}

TEST(Masks, NobodyWaitsForALateMaskAndItsRowRunsOnce) {
  FakeModel sound;
  const double alone = seconds_alone(kNoDrafts, plain(300));
  for (const double mask_seconds : {3e-3, 0.02, 10.0}) {
    Timed timed(kNoDrafts, mask_seconds);
    Driver& driver = timed.driver;
    const std::vector requests{constrained(40), plain(300), constrained(300)};
    for (const Request& request : requests) driver.add(request);
    EXPECT_LT(timed.seconds_until_ended(1), alone * 1.04) << mask_seconds;
    EXPECT_LT(timed.seconds_until_ended(2), alone * 1.04) << mask_seconds;
    // The slow one is held up by its masks, and by the steps that they end in.
    EXPECT_LT(timed.seconds_until_ended(0), std::max(alone * 1.04, 41 * (mask_seconds + 3 * alone / 300)));
    for (int id = 0; id < 3; ++id) EXPECT_EQ(difference(driver[id], run_alone(sound, requests[id])), "");
    // At 20 ms it outlives the others, and from then on is waited for.
    EXPECT_EQ(driver.statistics().late_masks, mask_seconds == 0.02 ? 31 : 40);
    EXPECT_EQ(driver.statistics().computed_tokens, (2 + 39) + (3 + 299) + (2 + 299));
  }
}

TEST(Masks, ALateReplyKeepsItsPlaceUntilItIsCancelled) {
  Timed timed({.step_rows = 2, .speculation = Speculation::kOff}, 1.0);
  Driver& driver = timed.driver;
  for (const Request& request : {constrained(5), plain(50), plain(5)}) driver.add(request);
  driver.step_until_tokens(1, 20);
  EXPECT_EQ(driver.tokens_of(0) + driver.tokens_of(2), 0);
  driver.scheduler().cancel(0);
  driver.finish();
  EXPECT_EQ(driver[0].replies[0].finish, FinishReason::kCancelled);
  EXPECT_EQ(driver.tokens_of(2), 5);
  EXPECT_LT(timed.model.now(), 0.2);
}

TEST(Masks, AMishapEndsItsOwnReplyAtTheSameTokenWithAndWithoutDrafts) {
  FakeModel model;
  const std::vector<TokenId> free = ids_of(run_alone(model, constrained(60)).replies[0]);
  for (const auto& [mishap, message] : {std::pair{Mishap::kEmptyMask, "allows no token"},
                                        {Mishap::kMaskThrows, "the mask is trapped"},
                                        {Mishap::kAcceptThrows, "the token is trapped"}}) {
    // Many of these traps are first met by a draft that the model rejects.
    for (TokenId trap = 0; trap < kVocabulary; ++trap) {
      Request request = constrained(60);
      request.make_constraint = trapped_parity(kVocabulary, 1000, trap, mishap);
      const int before = static_cast<int>(std::ranges::find(free, trap) - free.begin());
      const bool fails = before < (mishap == Mishap::kAcceptThrows ? 60 : 59);
      const int tokens = fails ? std::min(before + 1, 59) : 60;
      for (const EngineOptions& options : {kNoDrafts, EngineOptions{.draft_length = 5}}) {
        Driver driver(model, options);
        driver.add(plain(70));
        const Reply& reply = driver.run(request).replies[0];
        EXPECT_EQ(ids_of(reply), std::vector(free.begin(), free.begin() + tokens));
        EXPECT_EQ(reply.finish, fails ? FinishReason::kError : FinishReason::kLength);
        EXPECT_THAT(reply.error, HasSubstr(fails ? message : ""));
        EXPECT_EQ(driver.tokens_of(0), 70);
      }
    }
  }
}

TEST(Masks, AReplyEndsWithStopOnlyIfItsConstraintTakesTheStopToken) {
  FakeModel model;
  Request request = constrained(60);
  request.stop_tokens = {0};
  const Reply stopped = run_alone(model, request).replies[0];
  EXPECT_EQ(stopped.finish, FinishReason::kStop);
  request.make_constraint = trapped_parity(kVocabulary, 1000, 0, Mishap::kAcceptThrows);
  const Reply refused = run_alone(model, request).replies[0];
  EXPECT_EQ(refused.finish, FinishReason::kError);
  EXPECT_EQ(joined(ids_of(refused), {0}), ids_of(stopped));
}

TEST(Masks, AFailureOfOurOwnIsNotTheClients) {
  FakeModel model;
  Request request = plain(5);
  request.make_constraint = []() -> std::unique_ptr<TokenConstraint> { throw std::bad_alloc(); };
  EXPECT_THAT([&] { run_alone(model, request); }, testing::ThrowsMessage<Error>(HasSubstr("bad_alloc")));
}

// Notes who calls its constraints. Their masks wait until it is opened.
class Gate {
 public:
  Request request(int choices) {
    Request request = plain(3);
    request.choices = choices;
    request.make_constraint = [this] { return std::make_unique<Constraint>(*this); };
    return request;
  }
  void await_callers(int count) const {
    for (int seen = waiting; seen < count; seen = waiting) waiting.wait(seen);
  }
  void open() { opening_.set_value(); }

  std::atomic<int> waiting = 0;
  std::set<std::thread::id> callers;

 private:
  struct Constraint final : TokenConstraint {
    explicit Constraint(Gate& gate) : gate(gate), opened(gate.opened_) { gate.note(); }
    bool fill_mask(std::span<uint32_t> /*mask*/) override {
      gate.note();
      ++gate.waiting;
      gate.waiting.notify_all();
      opened.wait();
      return false;
    }
    bool accept(TokenId /*token*/) override { return gate.note(); }
    void roll_back(int /*count*/) override { gate.note(); }
    bool finished() const override { return !gate.note(); }

    Gate& gate;
    std::shared_future<void> opened;
  };

  bool note() {
    const std::lock_guard lock(mutex_);
    callers.insert(std::this_thread::get_id());
    return true;
  }

  std::mutex mutex_;
  std::promise<void> opening_;
  const std::shared_future<void> opened_ = opening_.get_future().share();
};

// Tells when all choices have ended, and on which thread.
struct Watch {
  EventSink sink(int choices) {
    return [this, choices](Event&& event) mutable {
      if (event.finish != FinishReason::kNone && --choices == 0)
        ended.set_value({event.finish, std::this_thread::get_id()});
    };
  }

  std::promise<std::pair<FinishReason, std::thread::id>> ended;
};

TEST(MaskThreads, StuckConstraintsHoldUpNoOtherRequestAndTakeOneThreadEach) {
  FakeModel sound;
  FakeModel model;
  Gate gate;
  std::array<Watch, 5> watches;
  Engine engine(model, {.draft_length = 3});
  for (Watch& watch : watches) engine.submit(gate.request(4), watch.sink(4));
  gate.await_callers(length(watches));
  for (const Request& request : {plain(100), constrained(100)}) {
    EXPECT_EQ(difference(complete(engine, request), run_alone(sound, request)), "");
  }
  EXPECT_EQ(gate.waiting, length(watches));
  gate.open();
  std::thread::id engine_thread;
  for (Watch& watch : watches) {
    const auto [finish, thread] = watch.ended.get_future().get();
    EXPECT_EQ(finish, FinishReason::kLength);
    engine_thread = thread;
  }
  EXPECT_FALSE(gate.callers.contains(engine_thread));
}

TEST(MaskThreads, ChoicesRunAtOnceWhereThatIsAllowed) {
  FakeModel model;
  Gate gate;
  Watch watch;
  Engine engine(model, {.mask_threads_per_request = 3});
  engine.submit(gate.request(8), watch.sink(8));
  gate.await_callers(3);
  complete(engine, plain(100));
  EXPECT_EQ(gate.waiting, 3);
  gate.open();
  EXPECT_EQ(watch.ended.get_future().get().first, FinishReason::kLength);
}

TEST(MaskThreads, RequestsEndAtOnceWhenCancelledOrShutDownDuringAStuckCall) {
  FakeModel model;
  Gate gate;
  Watch cancelled;
  Watch shut_down;
  auto engine = std::make_unique<Engine>(model, EngineOptions{});
  const RequestId id = engine->submit(gate.request(3), cancelled.sink(3));
  engine->submit(gate.request(3), shut_down.sink(3));
  gate.await_callers(2);
  engine->cancel(id);
  EXPECT_EQ(cancelled.ended.get_future().get().first, FinishReason::kCancelled);
  engine->change_weights([] {});
  std::jthread closing([&] { engine.reset(); });
  EXPECT_EQ(shut_down.ended.get_future().get().first, FinishReason::kCancelled);
  gate.open();
  closing.join();
  EXPECT_EQ(gate.waiting, 2);  // The other choices' masks were never begun.
}

}  // namespace
}  // namespace lockstep
