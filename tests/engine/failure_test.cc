// Logits that are not numbers, steps that fail and devices that are lost.
#include <gmock/gmock.h>

#include <map>

#include "engine/driver.h"
#include "engine/fake_model.h"
#include "engine/random_tokens.h"

namespace lockstep {
namespace {

using testing::AllOf;
using testing::HasSubstr;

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
  for (const int max_tokens : {0, 5}) {
    Scheduler scheduler(model, {});
    Request request = request_of(700, max_tokens);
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

}  // namespace
}  // namespace lockstep
