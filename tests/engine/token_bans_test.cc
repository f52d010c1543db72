#include "engine/token_bans.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "engine/driver.h"
#include "engine/fake_model.h"

namespace lockstep {
namespace {

using Sequences = std::vector<std::vector<TokenId>>;

// By the definition, one token at a time.
std::vector<TokenId> greedy_reply(const FakeModel& model, const Request& request, TokenId suppressed,
                                  const Sequences& sequences) {
  std::vector<TokenId> text = request.prompt;
  for (int count = 0; count < request.max_tokens; ++count) {
    std::vector<float> logits = model.logits_after(text);
    logits[suppressed] = -INFINITY;
    for (const auto& sequence : sequences) {
      if (sequence.size() <= text.size() + 1 && std::equal(sequence.rbegin() + 1, sequence.rend(), text.rbegin())) {
        logits[sequence.back()] = -INFINITY;
      }
    }
    text.push_back(static_cast<TokenId>(std::ranges::max_element(logits) - logits.begin()));
  }
  return {text.begin() + length(request.prompt), text.end()};
}

TEST(TokenBans, FollowTheirDefinitionUnderDraftsAndOverlappedSteps) {
  FakeModel model;
  Request request{.prompt = {3, 9}, .sampling = {.temperature = 0}, .max_tokens = 300};
  const std::vector<TokenId> free = joined(request.prompt, ids_of(run_alone(model, request).replies[0]));
  Sequences sequences;
  for (int first = 0; first < 100; first += 5) {
    sequences.emplace_back(free.begin() + first, free.begin() + first + 2 + (first + 1) % 3);
  }
  const TokenId suppressed = free.back();
  request.sampling.logit_bias = {{suppressed, 1e6F}};
  request.bans = std::make_shared<TokenBans>(std::vector{suppressed}, sequences);
  const std::vector<TokenId> expected = greedy_reply(model, request, suppressed, sequences);
  ASSERT_NE(expected, greedy_reply(model, request, suppressed, {}));

  Driver drafting(model, {.draft_length = 4});
  EXPECT_EQ(ids_of(drafting.run(request).replies[0]), expected);
  EXPECT_GT(drafting.statistics().accepted_draft_tokens, 20);
  Driver overlapping(model, {.speculation = Speculation::kOff, .overlap_steps = true});
  EXPECT_EQ(ids_of(overlapping.run(request).replies[0]), expected);
  EXPECT_GT(overlapping.statistics().steps_sampled_apart, 0);
}

TEST(TokenBans, AConstraintThatLeavesOnlyBannedTokensIsAnError) {
  FakeModel model;
  const int vocabulary = model.facts().vocabulary;
  std::vector<TokenId> odd;
  for (TokenId token = 1; token < vocabulary; token += 2) odd.push_back(token);
  const Request request{.prompt = {3},
                        .sampling = {.logit_bias = {{0, 100.0F}}},
                        .max_tokens = 5,
                        .bans = std::make_shared<TokenBans>(odd, Sequences{}),
                        .make_constraint = alternating_parity(vocabulary, 4)};
  EXPECT_THAT(run_alone(model, request).replies.at(0).error, testing::HasSubstr("bans"));
}

}  // namespace
}  // namespace lockstep
