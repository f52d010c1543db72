// Seeded runs of arrivals, cancellations, late masks and memory pressure on machines of every shape.
#include <gtest/gtest.h>

#include "engine/driver.h"
#include "engine/fake_model.h"
#include "engine/random_tokens.h"
#include "engine/timed_masks.h"

namespace lockstep {
namespace {

constexpr int kSeeds = 150;
constexpr int kRequests = 24;
constexpr int kVocabulary = 48;

class Scenario {
 public:
  Scenario(int seed, int tenants, int constrained_one_in, int scored_one_in)
      : random_(seed, kVocabulary),
        model_(draw_machine()),
        options_(draw_options()),
        tenants_(tenants),
        constrained_one_in_(constrained_one_in),
        scored_one_in_(scored_one_in) {}

  void run(EngineStatistics& seen) {
    Driver driver(
        model_, options_, [this] { return model_.now(); }, &masks_);
    const int steps_between_arrivals = random_.between(1, 30);
    while (length(requests_) < kRequests || !driver.scheduler().idle()) {
      if (length(requests_) < kRequests && one_in(steps_between_arrivals)) {
        requests_.push_back(draw_request(driver));
        driver.add(requests_.back());
      }
      disturb(driver);
      ASSERT_NO_FATAL_FAILURE(step_without_stalling(driver));
    }
    seen = driver.statistics();
    seen.preemptions = preemptions_for_memory_;
    EXPECT_EQ(seen.used_pages + seen.used_slots + seen.running_sequences + seen.waiting_requests, 0);
    EXPECT_EQ(seen.finished_requests, kRequests);
    for (int id = 0; id < kRequests; ++id) {
      ASSERT_TRUE(driver.ended(id));
      ASSERT_EQ(difference(driver[id], run_alone(model_, requests_[id])), "") << "request " << id;
    }
  }

 private:
  bool one_in(int count) { return random_.between(1, count) == 1; }
  template <class T>
  T any_of(std::initializer_list<T> values) {
    return values.begin()[random_.between(0, length(values) - 1)];
  }

  FakeOptions draw_machine() {
    FakeOptions options;
    ExecutorFacts& facts = options.facts;
    facts.has_slots = !one_in(3);
    facts.has_pages = !facts.has_slots || !one_in(6);
    facts.has_draft_head = facts.has_pages && one_in(2);
    facts.context = any_of({100, 256, 450});
    facts.max_sequences = any_of({1, 3, 8, 16});
    facts.max_step_rows = any_of({16, 64, 200});
    facts.capacity = {.pages = any_of({2, 4, 6, 8, 12, 100}), .slots = facts.max_sequences + any_of({0, 1, 8})};
    if (one_in(2)) facts.capacity.host_pages = facts.has_pages ? random_.between(0, 24) : 0;
    if (one_in(2)) facts.capacity.host_slots = random_.between(0, 4);
    options.predictability = any_of({0.0, 0.7, 1.0});
    return options;
  }

  EngineOptions draw_options() {
    return {.step_rows = any_of({0, 0, 7, 33}),
            .prefix_cache = !one_in(5),
            .checkpoint_interval = any_of({20, 128, 4096}),
            .speculation = any_of({Speculation::kOff, Speculation::kNgram, Speculation::kAuto, Speculation::kAuto}),
            .draft_length = one_in(2) ? 0 : random_.between(1, kMaxTentative),
            .overlap_steps = !one_in(3)};
  }

  // Mostly some part of an earlier prompt and of its reply so far, as conversations and retries are.
  Request draw_prompt(const Driver& driver, int longest) {
    std::vector<TokenId> prompt;
    std::vector<EmbeddedSpan> spans;
    if (!requests_.empty() && !one_in(4)) {
      const int earlier = random_.between(0, length(requests_) - 1);
      prompt = requests_[earlier].prompt;
      spans = requests_[earlier].spans;
      if (one_in(2)) prompt = joined(prompt, ids_of(driver[earlier].replies.back()));
      prompt.resize(std::max(0, length(prompt) - any_of({0, 0, 1, 3, random_.between(0, length(prompt))})));
    }
    const int to_page_end = kPageTokens - length(prompt) % kPageTokens;
    prompt = random_.extend(prompt, any_of({0, 1, 5, to_page_end, to_page_end + 1, random_.between(1, 300)}));
    prompt.resize(std::clamp(length(prompt), 1, longest));
    vary_images(spans, length(prompt));
    return {.prompt = std::move(prompt), .spans = std::move(spans)};
  }

  // The same placeholders may now be text or another image, and a new image may follow.
  void vary_images(std::vector<EmbeddedSpan>& spans, int tokens) {
    const int hidden = model_.facts().hidden;
    std::erase_if(spans, [&](const EmbeddedSpan& span) { return span.first + span.rows > tokens || one_in(10); });
    for (EmbeddedSpan& span : spans) {
      if (one_in(4)) span = made_up_image(random_.between(0, 2), span.first, 1, span.rows, hidden);
    }
    const int first = random_.between(spans.empty() ? 0 : spans.back().first + spans.back().rows, tokens);
    const int width = any_of({1, 3, 9});
    const int height = std::min(any_of({1, 2, 12}), (tokens - first) / width);
    if (height == 0 || !one_in(3)) return;
    EmbeddedSpan& span = spans.emplace_back(made_up_image(random_.between(0, 2), first, height, width, hidden));
    if (one_in(4)) span = {span.first, span.rows, span.hash + " in a line", span.embeddings, {}};
    const bool may_be_two_way = span.rows <= model_.facts().max_step_rows;
    if (one_in(2)) span = fake_picture(random_.between(0, 2), first, span.rows, may_be_two_way && one_in(2));
  }

  Request draw_request(Driver& driver) {
    const Request input = draw_prompt(driver, driver.scheduler().context() - 1);
    Request request{.prompt = input.prompt,
                    .sampling = {.temperature = any_of({0.0F, 0.7F, 1.5F}), .top_k = any_of({0, 5})},
                    .seed = requests_.size(),
                    .choices = one_in(5) ? 3 : 1,
                    .max_tokens = any_of({0, 1, 2, 10, 70, 200}),
                    .top_logprobs = any_of({0, 3}),
                    .score_prompt = one_in(scored_one_in_),
                    .keep_logits_every = any_of({0, 0, 5}),
                    .cache_salt = one_in(6) ? "other" : "",
                    .spans = input.spans,
                    .adapter = fake_adapter(one_in(4) ? random_.between(1, 4) : 0),
                    .keep_hidden = one_in(4)};
    if (tenants_ > 1 && one_in(2)) request.tenant = random_.between(1, tenants_ - 1);
    if (one_in(3)) request.stop_tokens = random_.draw(1);
    if (one_in(6)) request.sampling.repetition_penalty = 1.3F;
    if (one_in(6)) request.sampling.frequency_penalty = 0.4F;
    if (one_in(6)) request.sampling.logit_bias = {{0, 3.0F}};
    if (one_in(6)) {
      std::vector<std::vector<TokenId>> pairs;
      for (TokenId token = 1; token + 1 < kVocabulary; token += 3) pairs.push_back({token, token + 1});
      request.bans = std::make_shared<TokenBans>(random_.draw(2), pairs);
    }
    if (one_in(constrained_one_in_)) {
      const int tokens = random_.between(1, 30);
      const Mishap mishap = any_of({Mishap::kEmptyMask, Mishap::kMaskThrows, Mishap::kAcceptThrows});
      request.make_constraint = one_in(3) ? trapped_parity(kVocabulary, tokens, random_.draw(1)[0], mishap)
                                          : alternating_parity(kVocabulary, tokens);
    }
    if (request.max_tokens == 0 && request.choices == 1 && !request.score_prompt) request.candidates = random_.draw(2);
    if (one_in(3)) request.checkpoint_hints = {random_.between(0, length(request.prompt))};
    draw_trainers_options(request);
    return request;
  }

  void draw_trainers_options(Request& request) {
    request.processed_logprobs = one_in(3);
    request.keep_ranks = one_in(3);
    request.keep_sampling_mask = one_in(3);
    if (one_in(2)) request.routed_experts_from = one_in(3) ? random_.between(0, length(request.prompt) - 1) : 0;
    if (one_in(4)) request.min_tokens = random_.between(0, request.max_tokens);
    if (one_in(6)) request.allowed_tokens = std::make_shared<std::vector<TokenId>>(random_.draw(40));
    if (one_in(6)) {
      std::vector<std::vector<TokenId>> runs;
      for (TokenId token = 0; token + 2 < kVocabulary; token += 5) runs.push_back({token, token + 1, token + 2});
      request.bad_words = std::make_shared<TokenBans>(random_.draw(1), runs);
    }
  }

  void disturb(Driver& driver) {
    if (requests_.empty()) return;
    const int recent = random_.between(std::max(0, length(requests_) - 8), length(requests_) - 1);
    const auto cancel = [&](std::optional<int> choice) {
      driver.scheduler().cancel(recent, choice);
      --calls_without_a_step_;  // The next call delivers the ending before it waits for a mask.
    };
    if (one_in(100)) cancel({});
    if (one_in(100)) cancel(random_.between(0, 2));
    // Without a cache to resume from, endless preemption would starve any scheduler.
    if (one_in(40) && forced_preemptions_++ < 12) driver.scheduler().preempt_youngest();
    if (one_in(400) && forced_preemptions_++ < 12)
      driver.scheduler().change_weights([&] { EXPECT_EQ(model_.outstanding(), 0); });
  }

  // Work goes on while there is any, and no more of it is done than admitting requests in order can need.
  void step_without_stalling(Driver& driver) {
    const EngineStatistics before = driver.statistics();
    const int masks_before = masks_.taken();
    const int stages_before = model_.encoder().stages_run;
    driver.step();
    const EngineStatistics after = driver.statistics();
    preemptions_for_memory_ += after.preemptions - before.preemptions;
    const bool moved = after.steps + after.steps_sampled_apart > before.steps + before.steps_sampled_apart ||
                       masks_.taken() > masks_before || model_.encoder().stages_run > stages_before;
    calls_without_a_step_ = moved || driver.scheduler().idle() ? 0 : calls_without_a_step_ + 1;
    ASSERT_LE(calls_without_a_step_, 2);
    ASSERT_LT(after.computed_tokens, 4 * 3 * kRequests * model_.facts().context);
    ASSERT_LE(model_.encoder().stages_run, FakeEncoder::kStages * (2 * after.encoded_pictures + kRequests));
  }

  RandomTokens random_;
  FakeModel model_;
  EngineOptions options_;
  int tenants_;
  int constrained_one_in_;
  int scored_one_in_;
  // A step takes a few milliseconds.
  TimedMasks masks_{model_, [this](const MaskJob&) { return any_of({0.0, 1e-4, 1e-4, 2e-3, 4e-3, 0.03}); }};
  std::vector<Request> requests_;
  int forced_preemptions_ = 0;
  int64_t preemptions_for_memory_ = 0;
  int calls_without_a_step_ = 0;
};

void run_scenarios(int tenants, int constrained_one_in = 6, int scored_one_in = 8) {
  std::map<std::string, int> seeds_with;
  for (int seed = 0; seed < kSeeds; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    EngineStatistics seen;
    try {
      Scenario(seed, tenants, constrained_one_in, scored_one_in).run(seen);
    } catch (const std::exception& failure) {
      ADD_FAILURE() << failure.what();
    }
    ASSERT_FALSE(testing::Test::HasFailure());
    seeds_with["preemptions for memory"] += seen.preemptions > 0 ? 1 : 0;
    seeds_with["cache hits"] += seen.cached_prompt_tokens > 0 ? 1 : 0;
    seeds_with["loads from the host tier"] += seen.host_tier_loads > 0 ? 1 : 0;
    seeds_with["accepted drafts"] += seen.accepted_draft_tokens > 0 ? 1 : 0;
    seeds_with["rejected drafts"] += seen.accepted_draft_tokens < seen.drafted_tokens ? 1 : 0;
    seeds_with["overlapped steps"] += seen.overlapped_steps > 0 ? 1 : 0;
    seeds_with["sampling apart"] += seen.steps_sampled_apart > 0 ? 1 : 0;
    seeds_with["late masks"] += seen.late_masks > 0 ? 1 : 0;
    seeds_with["mixed steps"] += seen.mixed_steps > 0 ? 1 : 0;
    seeds_with["pictures"] += seen.encoded_pictures > 0 ? 1 : 0;
  }
  for (const auto& [condition, seeds] : seeds_with) EXPECT_GE(seeds, kSeeds / 20) << "too few seeds had " << condition;
}

TEST(Properties, NothingLeaksNothingStallsAndEveryOutputIsAsIfAlone) { run_scenarios(1); }
TEST(Properties, TheSameHoldsWhenTenantsPreemptOneAnother) { run_scenarios(5); }
TEST(Properties, TheSameHoldsWhenEveryReplyWaitsForMasks) { run_scenarios(2, 1); }
TEST(Properties, TheSameHoldsWhenEveryPromptIsScored) { run_scenarios(2, 6, 1); }

TEST(Properties, AReplyAloneFollowsTheModelsLogits) {
  FakeModel model;
  std::vector<TokenId> text = RandomTokens(1, kVocabulary).draw(300);
  const Request request{.prompt = text, .sampling = {.temperature = 0}, .max_tokens = 70, .keep_logits_every = 1};
  const Completion alone = run_alone(model, request);
  ASSERT_EQ(alone.replies.at(0).tokens.size(), 70);
  for (const OutputToken& token : alone.replies[0].tokens) {
    const std::vector<float> logits = model.logits_after(text);
    ASSERT_EQ(token.logits, logits);
    ASSERT_EQ(token.id, std::max_element(logits.begin(), logits.end()) - logits.begin());
    text.push_back(token.id);
  }
  Request other = request;
  other.prompt[0] ^= 1;
  EXPECT_NE(difference(run_alone(model, other), alone), "");
}

// The load never lets up, and each newcomer is short enough to overtake a long prompt.
TEST(Properties, ALargeRequestIsNotStarvedBySmallOnes) {
  for (int seed = 0; seed < 30; ++seed) {
    const int tenants = std::array{1, 2, 40}.at(seed % 3);
    FakeOptions machine;
    machine.facts.capacity.pages = 20;
    FakeModel model(machine);
    Driver driver(model, {}, [&] { return model.now(); });
    RandomTokens random(seed, kVocabulary);
    const auto add_small = [&] {
      const int tenant = tenants == 1 ? 0 : random.between(1, tenants - 1);
      driver.add({.prompt = random.draw(random.between(1, 120)), .max_tokens = 30, .tenant = tenant});
    };
    for (int step = 0; step < 10; ++step, driver.step()) add_small();
    const int large = driver.add({.prompt = random.draw(random.between(600, 1200)), .max_tokens = 70});
    for (int step = 0; !driver.ended(large); ++step, driver.step()) {
      // In a crowd it needs a few turns, and everyone else has one between them.
      ASSERT_LT(step, tenants > 2 ? 800 : 300) << "seed " << seed;
      add_small();
    }
    EXPECT_EQ(driver.tokens_of(large), 70);
  }
}

}  // namespace
}  // namespace lockstep
