// The property tests show that routed experts are always those of a request alone. These show what they cost.
#include <gtest/gtest.h>

#include <array>

#include "engine/driver.h"
#include "engine/fake_model.h"
#include "engine/random_tokens.h"

namespace lockstep {
namespace {

constexpr int kWidth = 6;

Request asking(std::vector<TokenId> prompt, int from = 0) {
  return {.prompt = std::move(prompt), .max_tokens = 90, .routed_experts_from = from};
}

std::vector<uint16_t> all_experts(const Completion& completion) {
  std::vector<uint16_t> all = completion.prompt_routed_experts;
  for (const OutputToken& token : completion.replies.at(0).tokens) {
    all.insert(all.end(), token.routed_experts.begin(), token.routed_experts.end());
  }
  return all;
}

TEST(RoutedExperts, AReplyHasThoseOfTheSameTokensAsAPromptAndDenseLayersHaveZeros) {
  FakeModel model;
  const Request request = asking(RandomTokens(1, 48).draw(200));
  const Completion reply = Driver(model).run(request);
  const std::vector<uint16_t> experts = all_experts(reply);
  ASSERT_EQ(length(experts), (200 + 90 - 1) * kWidth);
  Request reading = asking(joined(request.prompt, ids_of(reply.replies[0])));
  reading.max_tokens = 0;
  EXPECT_EQ(all_experts(run_alone(model, reading)), experts);
  reading.routed_experts_from = 150;
  EXPECT_EQ(all_experts(run_alone(model, reading)), std::vector(experts.begin() + 150L * kWidth, experts.end()));
  std::array<int, kWidth> sums{};
  for (int index = 0; index < length(experts); ++index) sums.at(index % kWidth) += experts[index];
  for (int column = 0; column < kWidth; ++column) EXPECT_EQ(sums.at(column) == 0, column / 2 == 1);
}

TEST(RoutedExperts, TheNextTurnTakesThemFromTheCache) {
  for (const Speculation speculation : {Speculation::kOff, Speculation::kAuto}) {
    FakeModel model;
    Driver driver(model, {.speculation = speculation}, [&] { return model.now(); });
    Request first = asking(RandomTokens(2, 48).draw(300));
    first.min_tokens = 70;
    first.stop_tokens = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20};
    const Reply reply = driver.run(first).replies[0];
    ASSERT_EQ(reply.finish, FinishReason::kStop);
    const Request second = asking(joined(joined(first.prompt, ids_of(reply)), {30, 31, 32}));
    const Completion seen = driver.run(second);
    EXPECT_GE(seen.cached_tokens, 300 + length(reply.tokens) - 1);
    EXPECT_EQ(difference(seen, run_alone(model, second)), "");
  }
}

TEST(RoutedExperts, APromptThatWasCachedWithoutThemIsComputedAgainAndChoicesShareIt) {
  FakeModel model;
  Driver driver(model);
  Request request = asking(RandomTokens(3, 48).draw(1000));
  request.max_tokens = 1;
  driver.run({.prompt = request.prompt, .max_tokens = 1});
  request.choices = 8;
  const Completion seen = driver.run(request);
  EXPECT_EQ(seen.cached_tokens, 0);
  EXPECT_LT(driver.statistics().computed_tokens, 2100);
  EXPECT_EQ(driver.run(request).cached_tokens, 999);
  EXPECT_EQ(difference(seen, run_alone(model, request)), "");
}

}  // namespace
}  // namespace lockstep
