// Logits that are not numbers, steps that fail and devices that are lost.
#include <gmock/gmock.h>

#include <atomic>
#include <map>

#include "engine/driver.h"
#include "engine/fake_model.h"
#include "engine/random_tokens.h"

namespace lockstep {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::ThrowsMessage;

enum class Call : uint8_t { kNone, kLaunch, kDraft, kCollect, kCopyPage, kCopySlot };

// Calls of one kind throw, after `good_calls` of them, `bad_calls` times.
class FaultyDevice final : public Executor {
 public:
  explicit FaultyDevice(const FakeOptions& options) : model_(options) {}

  const ExecutorFacts& facts() const override { return model_.facts(); }
  void launch(Program program, const Step& step) override {
    enter(is_draft(program) ? Call::kDraft : Call::kLaunch);
    if (!is_draft(program) && std::ranges::count(step.tokens, poison) > 0) fail("a poisoned step");
    model_.launch(program, step);
  }
  StepResult collect() override {
    StepResult result = model_.collect();
    enter(Call::kCollect);
    return result;
  }
  void allow_replay(bool /*allowed*/) override {}
  void copy_page(int from, int to) override {
    enter(Call::kCopyPage);
    model_.copy_page(from, to);
  }
  void copy_slot(int from, int to) override {
    enter(Call::kCopySlot);
    model_.copy_slot(from, to);
  }

  Call faulty = Call::kNone;
  int good_calls = 0;
  int bad_calls = std::numeric_limits<int>::max();
  bool throws_an_int = false;
  TokenId poison = std::numeric_limits<TokenId>::max();

 private:
  void enter(Call call) {
    if (call != faulty || good_calls-- > 0 || bad_calls-- <= 0) return;
    if (throws_an_int) throw 1;
    fail("an illegal address");
  }

  FakeModel model_;
};

constexpr std::array kCalls{Call::kLaunch, Call::kDraft, Call::kCollect, Call::kCopyPage, Call::kCopySlot};

class Failures : public testing::Test {
 protected:
  struct Outcome {
    Completion completion;
    std::vector<std::string> errors;
  };

  Request request_of(int prompt_tokens, int max_tokens) {
    return {.prompt = random_.draw(prompt_tokens), .seed = ++seed_, .max_tokens = max_tokens};
  }

  const Outcome& add(Scheduler& scheduler, const Request& request) {
    Outcome& outcome = outcomes_.emplace_back();
    scheduler.add(outcomes_.size(), request, [&outcome](Event&& event) {
      if (event.finish == FinishReason::kError) {
        EXPECT_TRUE(event.tokens.empty());
        outcome.errors.push_back(event.error);
      }
      outcome.completion.add(std::move(event));
    });
    return outcome;
  }

  static void finish(Scheduler& scheduler) {
    scheduler.run_until([&] {
      scheduler.check_memory();
      return false;
    });
  }

  FakeOptions machine_;
  RandomTokens random_{7, machine_.facts.vocabulary};
  uint64_t seed_ = 0;
  std::deque<Outcome> outcomes_;
};

TEST_F(Failures, LogitsThatAreNotNumbersEndTheirReplyAloneAndAtTheSameTokenUnderDrafts) {
  machine_.gives_nan = [](int position, TokenId /*token*/, bool /*head*/) { return position == 99; };
  FakeModel model(machine_);
  const Request bystander = request_of(10, 80);
  for (int prompt_tokens = 80; prompt_tokens <= 100; ++prompt_tokens) {
    Scheduler scheduler(model, prompt_tokens % 3 == 0 ? kNothingShared : EngineOptions{.draft_length = 4});
    const Outcome& failed = add(scheduler, request_of(prompt_tokens, 50));
    const Outcome& other = add(scheduler, bystander);
    finish(scheduler);
    EXPECT_THAT(failed.errors, testing::ElementsAre(AllOf(HasSubstr("not numbers"), HasSubstr("position 100 "))));
    EXPECT_EQ(length(failed.completion.replies.at(0).tokens), 100 - prompt_tokens);
    EXPECT_EQ(difference(other.completion, run_alone(model, bystander)), "");
  }
}

TEST_F(Failures, APromptScoreThatIsNotANumberEndsEveryChoice) {
  machine_.gives_nan = [](int position, TokenId /*token*/, bool /*head*/) { return position == 299; };
  FakeModel model(machine_);
  for (const auto& [prompt_tokens, max_tokens] : {std::pair{700, 0}, {700, 5}, {310, 5}}) {
    Scheduler scheduler(model, {.speculation = Speculation::kOff});
    Request request = request_of(prompt_tokens, max_tokens);
    request.score_prompt = true;
    request.choices = 3;
    const Outcome& failed = add(scheduler, request);
    finish(scheduler);
    EXPECT_EQ(failed.errors.size(), 3);
    EXPECT_THAT(failed.errors, testing::Each(HasSubstr("position 300 ")));
    EXPECT_LT(failed.completion.prompt_scores.size(), 300);
  }
}

TEST_F(Failures, ANaNInADraftOrBehindARejectedOneChangesNothing) {
  FakeModel model(machine_);
  const Request request = request_of(20, 200);
  const Completion alone = run_alone(model, request);
  const std::vector<TokenId> text = joined(request.prompt, ids_of(alone.replies[0]));
  std::map<bool, int> given;
  model.options().gives_nan = [&](int position, TokenId token, bool head) {
    const bool nan = head ? position % 5 == 0 : token != text.at(position);
    given[head] += nan ? 1 : 0;
    return nan;
  };
  EXPECT_EQ(difference(Driver(model, {.draft_length = 4}).run(request), alone), "");
  EXPECT_GT(given[false], 0);
  EXPECT_GT(given[true], 0);
}

TEST_F(Failures, ANaNThatDoesNotComeAgainWithoutTheCacheAndDraftsChangesNothing) {
  FakeModel model(machine_);
  Request request = request_of(150, 40);
  request.sampling.presence_penalty = 0.5;
  const Request plain = request_of(150, 40);
  for (const Request& one : {request, plain}) {
    model.options().gives_nan = nullptr;
    const Completion alone = run_alone(model, one);
    for (const EngineOptions& options : {EngineOptions{.speculation = Speculation::kOff}, {.draft_length = 4}}) {
      for (int spoilt = 149; spoilt < 189; ++spoilt) {
        Scheduler scheduler(model, options);
        model.options().gives_nan = nullptr;
        add(scheduler, one);
        finish(scheduler);
        // The second run resumes from the cache, and is spoilt until it has been started afresh.
        const int64_t computed = scheduler.statistics().computed_tokens;
        model.options().gives_nan = [&](int position, TokenId /*token*/, bool head) {
          return !head && position == spoilt && scheduler.statistics().computed_tokens - computed <= spoilt;
        };
        const Outcome& outcome = add(scheduler, one);
        finish(scheduler);
        EXPECT_EQ(difference(outcome.completion, alone), "") << "spoilt at " << spoilt;
        EXPECT_GT(scheduler.statistics().computed_tokens - computed, 150);
      }
    }
  }
}

TEST_F(Failures, AHiddenStateThatIsNotNumbersIsComputedOnceMoreAndThenAnError) {
  FakeModel model(machine_);
  for (const int max_tokens : {0, 5}) {
    Request request = request_of(100, max_tokens);
    request.keep_hidden = true;
    model.options().gives_nan = nullptr;
    const Completion alone = run_alone(model, request);
    for (const bool lasting : {false, true}) {
      Scheduler scheduler(model, {.speculation = Speculation::kOff});
      model.options().gives_nan = [&](int /*position*/, TokenId /*token*/, bool /*head*/) {
        return lasting || scheduler.statistics().computed_tokens < 200;
      };
      const Outcome& outcome = add(scheduler, request);
      finish(scheduler);
      if (lasting) {
        EXPECT_THAT(outcome.errors, testing::ElementsAre(AllOf(HasSubstr("hidden values"), HasSubstr("position 99 "))));
        EXPECT_THAT(outcome.completion.hidden, testing::IsEmpty());
      } else {
        EXPECT_EQ(difference(outcome.completion, alone), "");
      }
    }
  }
}

TEST_F(Failures, ALostDeviceEndsEveryRequestAndRefusesLaterOnes) {
  machine_.facts.max_sequences = 4;
  for (const Call call : kCalls) {
    for (int good_calls = 0; good_calls < 8; ++good_calls) {
      SCOPED_TRACE(fmt::format("call {} after {}", static_cast<int>(call), good_calls));
      FaultyDevice device(machine_);
      device.faulty = call;
      device.good_calls = good_calls;
      device.throws_an_int = good_calls % 2 == 1;
      Engine engine(device, {.draft_length = 3});
      Request request = request_of(100, 40);
      request.choices = 3;
      int accepted = 0;
      const auto endings = std::make_shared<std::atomic<int>>();
      try {
        for (; accepted < 12; ++accepted) {
          request.prompt = random_.draw(100);
          engine.submit(request, [endings](Event&& event) { *endings += event.finish == FinishReason::kNone ? 0 : 1; });
        }
      } catch (const Error& error) {
        EXPECT_THAT(error.what(), HasSubstr("the device is lost"));
      }
      engine.drain();
      EXPECT_EQ(*endings, accepted * request.choices);
      EXPECT_EQ(endings.use_count(), 1) << "a sink is still held";
      EXPECT_THAT(engine.device_failure().value_or(""),
                  HasSubstr(device.throws_an_int ? "unknown" : "illegal address"));
      EXPECT_THAT([&] { complete(engine, request); }, ThrowsMessage<Error>(HasSubstr("the device is lost")));
    }
  }
}

TEST_F(Failures, AfterAnyOneCallFailsThoseThatWaitedGetTheirOwnResults) {
  machine_.facts.max_sequences = 2;
  FakeModel sound(machine_);
  for (const Call call : kCalls) {
    for (int good_calls = 0; good_calls < 8; ++good_calls) {
      SCOPED_TRACE(fmt::format("call {} after {}", static_cast<int>(call), good_calls));
      FaultyDevice device(machine_);
      device.faulty = call;
      device.good_calls = good_calls;
      device.bad_calls = 1;
      Scheduler scheduler(device, {.speculation = Speculation::kMtp, .draft_length = 3});
      std::vector<std::pair<Request, const Outcome*>> requests;
      for (int count = 0; count < 12; ++count) {
        const Request request = request_of(30, 12);
        requests.emplace_back(request, &add(scheduler, request));
      }
      finish(scheduler);
      int failed = 0;
      for (const auto& [request, outcome] : requests) {
        failed += length(outcome->errors);
        EXPECT_TRUE(!outcome->errors.empty() || difference(outcome->completion, run_alone(sound, request)).empty());
      }
      EXPECT_THAT(failed, testing::AnyOf(1, 2));
      EXPECT_FALSE(scheduler.device_failure());
    }
  }
}

TEST_F(Failures, AFailureAroundSamplingApartLeavesNoResultBehind) {
  machine_.facts.max_sequences = 2;
  FakeModel sound(machine_);
  for (const Call call : {Call::kLaunch, Call::kCollect}) {
    for (int good_calls = 0; good_calls < 10; ++good_calls) {
      SCOPED_TRACE(fmt::format("call {} after {}", static_cast<int>(call), good_calls));
      FaultyDevice device(machine_);
      device.faulty = call;
      device.good_calls = good_calls;
      device.bad_calls = 1;
      Scheduler scheduler(device, {.speculation = Speculation::kOff});
      Request request = request_of(30, 12);
      request.sampling.frequency_penalty = 1;
      request.make_constraint = alternating_parity(machine_.facts.vocabulary, 100);
      const std::array failed{&add(scheduler, request), &add(scheduler, request_of(30, 12))};
      const Outcome& waited = add(scheduler, request);
      finish(scheduler);
      for (const Outcome* outcome : failed) EXPECT_THAT(outcome->errors, testing::ElementsAre("an illegal address"));
      EXPECT_EQ(difference(waited.completion, run_alone(sound, request)), "");
      EXPECT_GE(scheduler.statistics().steps_sampled_apart, 11);
    }
  }
}

TEST_F(Failures, RequestsThatFailTheirStepsNeverMakeTheDeviceLost) {
  FaultyDevice device(machine_);
  device.poison = 5;
  Engine engine(device, {.speculation = Speculation::kOff});
  for (int attempt = 0; attempt < 50; ++attempt) {
    EXPECT_THAT([&] { complete(engine, {.prompt = {1, 5}, .choices = 8}); }, ThrowsMessage<Error>("a poisoned step"));
  }
  EXPECT_FALSE(engine.device_failure());
  EXPECT_EQ(complete(engine, {.prompt = {1, 2}, .max_tokens = 1}).replies.at(0).tokens.size(), 1);
}

}  // namespace
}  // namespace lockstep
