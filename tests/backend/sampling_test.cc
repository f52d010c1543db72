#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>
#include <tuple>

#include "backend/sampling/host_sampler.h"
#include "backend/sampling/math.h"
#include "base/error.h"
#include "check/harness/table.h"

namespace lockstep {
namespace {

using Tokens = std::set<TokenId>;

std::vector<float> logits_of(std::vector<float> probabilities) {
  for (float& value : probabilities) value = std::log(value);
  return probabilities;
}

const std::vector<float> kLogits = logits_of({0.05F, 0.4F, 0.1F, 0.3F, 0.15F});

TokenId draw(const StepOutput& output, const std::vector<float>& logits, const Step& step = {}) {
  return HostSampler().sample(output, step, logits).drawn.token;
}

std::vector<TokenId> draws(StepOutput output, const std::vector<float>& logits, int count, const Step& step = {}) {
  std::vector<TokenId> tokens;
  for (; std::ssize(tokens) < count; ++output.position) tokens.push_back(draw(output, logits, step));
  return tokens;
}

Tokens support(const StepOutput& output, const std::vector<float>& logits = kLogits, const Step& step = {}) {
  const std::vector<TokenId> tokens = draws(output, logits, 600, step);
  return {tokens.begin(), tokens.end()};
}

double chi_square(const std::vector<TokenId>& tokens, double temperature) {
  double total = 0;
  for (const float logit : kLogits) total += std::exp(logit / temperature);
  double statistic = 0;
  for (TokenId token = 0; token < std::ssize(kLogits); ++token) {
    const double expected = std::exp(kLogits[token] / temperature) / total * static_cast<double>(tokens.size());
    statistic +=
        std::pow(static_cast<double>(std::count(tokens.begin(), tokens.end(), token)) - expected, 2) / expected;
  }
  return statistic;
}

TEST(Sampling, GreedyTakesTheLowestIdAmongTheBest) {
  EXPECT_EQ(draw({}, {1, 3, 2, 3}), 1);
  EXPECT_EQ(draw({}, {NAN, -5, -INFINITY}), 1);
}

TEST(Sampling, OneLogitThatIsNotFiniteMakesEveryLogprobNan) {
  for (const float broken : {NAN, INFINITY, -INFINITY}) {
    for (const size_t place : {0, 17, 39}) {
      std::vector<float> logits(40, 1);
      logits[place] = broken;
      for (const StepOutput& output :
           {StepOutput{}, StepOutput{.temperature = 1, .top_p = 0.5F}, StepOutput{.forced = 3}}) {
        EXPECT_TRUE(std::isnan(HostSampler().sample(output, {}, logits).drawn.logprob)) << broken << " at " << place;
      }
    }
  }
}

TEST(Sampling, DrawsFollowTheTemperedSoftmax) {
  constexpr double kOneInAThousand = 18.5;  // at four degrees of freedom
  for (const float temperature : {0.6F, 1.0F, 2.0F}) {
    const std::vector<TokenId> tokens = draws({.temperature = temperature, .seed = 7}, kLogits, 40000);
    EXPECT_LT(chi_square(tokens, temperature), kOneInAThousand);
    EXPECT_GT(chi_square(tokens, temperature * 1.1), kOneInAThousand);
  }
}

TEST(Sampling, NoiseDependsOnSeedChoiceAndPosition) {
  const auto run = [](uint64_t seed, int choice, int position) {
    return draws({.temperature = 1, .seed = seed, .choice = choice, .position = position}, kLogits, 64);
  };
  EXPECT_EQ(run(1, 0, 0), run(1, 0, 0));
  EXPECT_NE(run(1, 0, 0), run(2, 0, 0));
  EXPECT_NE(run(1, 0, 0), run(1, 1, 0));
  EXPECT_NE(run(1, 1, 0), run(2, 0, 0));
  EXPECT_NE(run(1, 0, 0), run(1, 0, 64));
}

TEST(Sampling, FiltersKeepWhatTheyShould) {
  EXPECT_EQ(support({.temperature = 1}), (Tokens{0, 1, 2, 3, 4}));
  EXPECT_EQ(support({.temperature = 1, .top_k = 2}), (Tokens{1, 3}));
  EXPECT_EQ(support({.temperature = 1, .top_p = 0.75F}), (Tokens{1, 3, 4}));
  EXPECT_EQ(support({.temperature = 1, .top_p = 0}), (Tokens{1}));
  EXPECT_EQ(support({.temperature = 1, .min_p = 0.2F}), (Tokens{1, 2, 3, 4}));
  // Top-p measures against the 0.85 that top-k left.
  EXPECT_EQ(support({.temperature = 1, .top_k = 3, .top_p = 0.75F}), (Tokens{1, 3}));
  EXPECT_EQ(support({.temperature = 1, .top_k = 1}, {2, 1, 2}), (Tokens{0, 2}));
}

// The sampler neither sorts nor scores most tokens; this does both.
TEST(Sampling, ShortcutsAgreeWithSortingTheVocabulary) {
  check::Random random(3);
  std::vector<float> logits(3000);
  for (int trial = 0; trial < 60; ++trial) {
    for (float& logit : logits) logit = 2 * random.normal();
    const StepOutput output{
        .temperature = 1, .top_k = 1 + random.below(3000), .top_p = random.uniform(0.2F, 1), .seed = random.bits()};
    std::vector<TokenId> order(logits.size());
    std::iota(order.begin(), order.end(), 0);
    std::sort(order.begin(), order.end(), [&](TokenId a, TokenId b) { return logits[a] > logits[b]; });
    order.resize(output.top_k);
    double total = 0;
    for (const TokenId token : order) total += std::exp(double{logits[token]});
    std::pair<float, TokenId> best{-INFINITY, 0};
    double reached = 0;
    for (size_t i = 0; i < order.size() && reached < output.top_p * total; ++i) {
      const float gap = logits[order[0]] - logits[order[i]];
      best = std::max(best, {sampling::draw_score(sampling::noise_stream(output.seed, 0, 0), order[i], gap), order[i]});
      reached += std::exp(double{logits[order[i]]});
    }
    EXPECT_EQ(draw(output, logits), best.second) << "trial " << trial;
  }
}

TEST(Sampling, EditsChangeTheDrawButNotItsLogprob) {
  const Step biased{.edits = {{.token = 0, .add = 10}}};
  const Sample sample = HostSampler().sample({.edits = 1}, biased, kLogits);
  EXPECT_EQ(sample.drawn.token, 0);
  EXPECT_NEAR(sample.drawn.logprob, std::log(0.05), 1e-6);

  const Step repeated{.edits = {{.token = 0, .uses = 1}}};
  EXPECT_EQ(draw({.repetition_penalty = 1.2F, .edits = 1}, {3, 2}, repeated), 0);
  EXPECT_EQ(draw({.repetition_penalty = 2, .edits = 1}, {3, 2}, repeated), 1);
  EXPECT_EQ(draw({.repetition_penalty = 2, .edits = 1}, {-2, -3}, repeated), 1);
}

TEST(Sampling, AMaskIsObeyedHoweverUnlikelyItsTokens) {
  const Step step{.masks = {0b10101}};
  EXPECT_EQ(support({.temperature = 1, .first_mask_word = 0}, kLogits, step), (Tokens{0, 2, 4}));
  EXPECT_EQ(support({.temperature = 1, .first_mask_word = 0}, {-INFINITY, 50}, step), (Tokens{0}));
}

TEST(Sampling, LogprobsMatchDoublePrecisionAndIgnoreTheOrderOfTokens) {
  check::Random random(5);
  std::vector<float> logits(50001);
  for (float& logit : logits) logit = 4 * random.normal();
  double total = 0;
  for (const float logit : logits) total += std::exp(double{logit});
  const StepOutput output{.forced = 25000, .top_logprobs = 3};
  const Sample sample = HostSampler().sample(output, {}, logits);
  EXPECT_NEAR(sample.drawn.logprob, logits[25000] - std::log(total), 4e-6);
  std::vector<float> sorted = logits;
  std::sort(sorted.rbegin(), sorted.rend());
  for (int rank = 0; rank < 3; ++rank) {
    EXPECT_EQ(logits[sample.top[rank].token], sorted[rank]);
    EXPECT_NEAR(sample.top[rank].logprob, sorted[rank] - std::log(total), 4e-6);
  }
  std::reverse(logits.begin(), logits.end());
  EXPECT_EQ(HostSampler().sample(output, {}, logits).drawn.logprob, sample.drawn.logprob);
}

TEST(Sampling, PiecesOfTheVocabularyChangeNothing) {
  std::vector<float> logits = check::Random(9).normal_table(1, 1000).values;
  for (float& logit : logits) logit = std::round(4 * logit) / 2;  // ties within and between pieces
  Step step{.edits = {{3, 1, 0.5F}, {499, 0, 4}, {500, 1, 4}, {999, 0, -1}}};
  step.masks.assign(32, 0xFF0FF0F9);
  const std::vector<StepOutput> outputs = {{},
                                           {.forced = 700},
                                           {.edits = 4, .first_mask_word = 0},
                                           {.temperature = 1, .repetition_penalty = 2, .edits = 4},
                                           {.temperature = 2, .top_k = 40, .top_p = 0.9F, .first_mask_word = 0},
                                           {.temperature = 1, .top_p = 0.5F, .min_p = 0.1F}};
  HostSampler sampler;
  Tokens seen;
  for (StepOutput output : outputs) {
    for (; output.position < 40; ++output.position) {
      const int64_t pieces = 2 + output.position % 7;
      const auto backwards = [pieces](const auto& work) {
        for (int64_t piece = pieces - 1; piece >= 0; --piece) work(piece);
      };
      output.processed_logprobs = output.position % 2 == 0;
      output.keep_rank = true;
      output.sampling_mask_words = 32;
      const Sample whole = sampler.sample(output, step, logits);
      const Sample cut = sampler.sample(output, step, logits, {}, pieces, backwards);
      EXPECT_EQ(std::tie(cut.drawn.token, cut.drawn.logprob, cut.rank, cut.sampling_mask),
                std::tie(whole.drawn.token, whole.drawn.logprob, whole.rank, whole.sampling_mask));
      seen.insert(cut.drawn.token);
    }
  }
  EXPECT_GT(seen.size(), 30);
}

TEST(Sampling, ProcessedLogprobsAreThoseOfTheTokensThatAreLeft) {
  const StepOutput output{.temperature = 0.5F,
                          .top_k = 3,
                          .top_logprobs = 5,
                          .processed_logprobs = true,
                          .keep_rank = true,
                          .sampling_mask_words = 1};
  const Sample sample = HostSampler().sample(output, {}, kLogits);
  EXPECT_EQ(sample.sampling_mask, (std::vector<TokenId>{1, 3, 4}));
  ASSERT_EQ(sample.top.size(), 3);
  const std::array squares = {0.16, 0.09, 0.0225};
  for (int rank = 0; rank < 3; ++rank) EXPECT_NEAR(sample.top[rank].logprob, std::log(squares.at(rank) / 0.2725), 1e-6);
  EXPECT_EQ(sample.top.at(sample.rank - 1).token, sample.drawn.token);
  EXPECT_EQ(sample.top.at(sample.rank - 1).logprob, sample.drawn.logprob);
}

TEST(Sampling, WithNothingSetProcessedLogprobsHaveTheRawBits) {
  std::vector<float> logits = check::Random(3).normal_table(1, 20000).values;
  for (float& logit : logits) logit *= 6;
  for (const float temperature : {0.0F, 1.0F}) {
    StepOutput output{.temperature = temperature, .top_logprobs = kMaxTopLogprobs};
    const Sample raw = HostSampler().sample(output, {}, logits);
    output.processed_logprobs = true;
    const Sample processed = HostSampler().sample(output, {}, logits);
    EXPECT_EQ(processed.drawn.logprob, raw.drawn.logprob);
    ASSERT_EQ(processed.top.size(), kMaxTopLogprobs);
    for (int rank = 0; rank < kMaxTopLogprobs; ++rank) EXPECT_EQ(processed.top[rank].logprob, raw.top[rank].logprob);
  }
}

TEST(Sampling, RefusesOutputsThatReachOutsideTheStep) {
  EXPECT_THROW(draw({.forced = 5}, kLogits), Error);
  EXPECT_THROW(draw({.top_logprobs = kMaxTopLogprobs + 1}, kLogits), Error);
  EXPECT_THROW(draw({.edits = 1}, kLogits), Error);
  EXPECT_THROW(draw({.edits = 1}, kLogits, {.edits = {{.token = 5}}}), Error);
  EXPECT_THROW(draw({.first_mask_word = 0}, kLogits), Error);
}

// The GPU scores only the tokens that this bound lets win.
TEST(SamplingMath, TheNoiseNeverExceedsItsCeiling) {
  for (int shift = 0; shift < 64; ++shift) {
    for (TokenId token = 0; token < 2000; ++token) {
      for (const uint64_t bits : {sampling::noise_bits(shift, token) >> shift, (uint64_t{1} << shift) - token % 2}) {
        ASSERT_LT(sampling::gumbel(bits), sampling::gumbel_ceiling(bits)) << "for " << bits;
      }
    }
  }
  constexpr uint64_t kOneInAThousand = UINT64_MAX / 1000;
  EXPECT_NEAR(sampling::gumbel_ceiling(kOneInAThousand), sampling::gumbel(kOneInAThousand), 0.1);
}

}  // namespace
}  // namespace lockstep
