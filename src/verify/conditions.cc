// Each condition changes one thing about how the requests are run, and says what shows that it did.
#include <algorithm>
#include <utility>

#include "engine/checkpoint_store.h"
#include "engine/random_tokens.h"
#include "model/pipeline/pipeline_executor.h"
#include "verify/verifier.h"

namespace lockstep {
namespace {

const EngineOptions kPlain{.prefix_cache = false, .speculation = Speculation::kOff, .overlap_steps = false};
const EngineOptions kCaching{.prefix_cache = true, .speculation = Speculation::kOff, .overlap_steps = false};
const EngineOptions kOverlapping{.prefix_cache = false, .speculation = Speculation::kOff, .overlap_steps = true};
constexpr int kArrivalSteps = 6;
constexpr int kMostChunks = 700;  // of one prompt; more would take long and show nothing new

// Drafts the baseline's own tokens, and a wrong one at seeded places, so that every count of accepted drafts occurs
// on any weights. A request's seed must be its index in the baseline plus `first_seed`.
class InformedDrafter final : public Drafter {
 public:
  InformedDrafter(const Baseline& baseline, uint64_t first_seed, int vocabulary)
      : baseline_(baseline), first_seed_(first_seed), vocabulary_(vocabulary) {}

  float confidence(Sequence& /*sequence*/) override { return 1; }
  void learn(Sequence& /*sequence*/, int /*drafted*/, int /*accepted*/) override {}
  bool follows_model() const override { return false; }

  void draft(std::span<const DraftTask> tasks) override {
    for (const DraftTask& task : tasks) {
      Sequence& sequence = *task.sequence;
      const auto& known = baseline_[sequence.request().seed - first_seed_];
      const int right = turn_++ % (task.wanted + 1);
      for (int index = 0; index < task.wanted; ++index) {
        const TokenId token = known.at(length(sequence.tokens) + index).token;
        sequence.drafts.push_back(index == right ? (token + 1) % vocabulary_ : token);
      }
    }
  }

 private:
  const Baseline& baseline_;
  uint64_t first_seed_;
  int vocabulary_;
  int turn_ = 0;
};

Drafters make_informed_drafter(const Baseline& baseline, uint64_t first_seed, int vocabulary) {
  Drafters drafters;
  drafters.push_back(std::make_unique<InformedDrafter>(baseline, first_seed, vocabulary));
  return drafters;
}

// Its masks leave the baseline's reply as it is.
class AnyToken final : public TokenConstraint {
 public:
  explicit AnyToken(int vocabulary) : vocabulary_(vocabulary) {}

  bool fill_mask(std::span<uint32_t> mask) override {
    std::ranges::fill(mask, ~0U);
    mask.back() >>= length(mask) * 32 - vocabulary_;
    return true;
  }
  bool accept(TokenId /*token*/) override { return true; }
  void roll_back(int /*count*/) override {}
  bool finished() const override { return false; }

 private:
  int vocabulary_;
};

// Holds every third job back for a few turns of the scheduler.
class TardyMaskRunner final : public MaskRunner {
 public:
  void post(MaskJobs jobs) override {
    for (const auto& job : jobs) {
      job->run();
      (++posted_ % 3 == 0 ? late_ : done_).push_back(job);
    }
  }
  MaskJobs take(double /*seconds*/) override { return std::exchange(done_, {}); }
  void tick() {
    if (++ticks_ % 5 != 0) return;
    for (const auto& job : std::exchange(late_, {})) done_.push_back(job);
  }

 private:
  MaskJobs done_;
  MaskJobs late_;
  int posted_ = 0;
  int ticks_ = 0;
};

// An executor with only the first pages and slots of another, and all of its host tier.
class CrampedExecutor final : public Executor {
 public:
  CrampedExecutor(Executor& whole, int pages, int slots) : whole_(whole), facts_(whole.facts()) {
    facts_.capacity.pages = std::min(facts_.capacity.pages, pages);
    facts_.capacity.slots = std::min(facts_.capacity.slots, slots);
  }

  const ExecutorFacts& facts() const override { return facts_; }
  void launch(Program program, const Step& step) override { whole_.launch(program, step); }
  StepResult collect() override { return whole_.collect(); }
  void allow_replay(bool allowed) override { whole_.allow_replay(allowed); }
  void load_adapter(int slot, const Adapter& adapter) override { whole_.load_adapter(slot, adapter); }
  void copy_page(int from, int to) override {
    whole_.copy_page(renumber(from, &CacheCapacity::pages), renumber(to, &CacheCapacity::pages));
  }
  void copy_slot(int from, int to) override {
    whole_.copy_slot(renumber(from, &CacheCapacity::slots), renumber(to, &CacheCapacity::slots));
  }

 private:
  int renumber(int number, int CacheCapacity::*count) const {
    return number < facts_.capacity.*count ? number : number - facts_.capacity.*count + whole_.facts().capacity.*count;
  }

  Executor& whole_;
  ExecutorFacts facts_;
};

Request first_tokens(Request request, int tokens) {
  request.prompt.resize(tokens);
  request.max_tokens = 0;
  return request;
}

std::string describe_drafts(const EngineStatistics& seen) {
  return fmt::format("up to {} a step; {} accepted, {} taken back", seen.longest_draft, seen.accepted_draft_tokens,
                     seen.drafted_tokens - seen.accepted_draft_tokens);
}

}  // namespace

void Verifier::run_alone(Executor& executor) {
  Trial trial(executor, kPlain, baseline_);
  for (const Request& request : requests_) {
    trial.run(Trial::kUncompared, request);
    baseline_.push_back(trial.observed());
  }
  const EngineStatistics seen = trial.statistics();
  listener_({"alone", seen.most_sequences_in_step == 1 ? Verdict::kSame : Verdict::kDidNotOccur, seen.generated_tokens,
             fmt::format("the baseline: {} requests, {} prompt tokens", requests_.size(), seen.prompt_tokens)});
}

void Verifier::check_control(Executor& executor) {
  Trial trial(executor, kPlain, baseline_);
  Request request = short_request(0);
  request.prompt.front() = (request.prompt.front() + 1) % executor.facts().vocabulary;
  request.max_tokens = 1;
  trial.run(0, request);
  const bool noticed = !trial.difference().empty();
  listener_({"control", noticed ? Verdict::kSame : Verdict::kDidNotOccur, trial.compared(),
             noticed ? "a changed first token shows in the bits, as it must" : "a changed first token went unnoticed"});
}

void Verifier::check_load(Executor& executor, bool everything) {
  const EngineOptions options = everything ? EngineOptions{.draft_length = 3} : kPlain;
  Trial trial(executor, options, baseline_,
              everything ? make_informed_drafter(baseline_, options_.seed, executor.facts().vocabulary) : Drafters{});
  for (int index = 0; index < options_.sequences; ++index) {
    if (everything && index % 2 == 1) {
      trial.add(Trial::kUncompared, first_tokens(requests_[index], ceil_div(length(requests_[index].prompt), 2)));
    }
    trial.add(index, requests_[index]);
    if (index % ceil_div(options_.sequences, kArrivalSteps) == 0) trial.step();
  }
  if (everything) trial.scheduler().preempt_youngest();
  trial.finish();
  const EngineStatistics seen = trial.statistics();
  if (everything) {
    conclude("all together", trial, seen.mixed_steps > 0 && seen.drafted_tokens > 0 && seen.preemptions > 0,
             fmt::format("up to {} at once, {} drafts, {} tokens cached, {} preemption", seen.most_sequences_in_step,
                         seen.drafted_tokens, seen.cached_prompt_tokens, seen.preemptions));
  } else {
    conclude("staggered load", trial, seen.most_sequences_in_step == options_.sequences && seen.mixed_steps > 0,
             fmt::format("up to {} at once; {} steps mixed prefill and decode", seen.most_sequences_in_step,
                         seen.mixed_steps));
  }
}

void Verifier::check_overlap(Executor& executor) {
  Trial trial(executor, kOverlapping, baseline_);
  for (const int index : kFew) trial.add(index, short_request(index));
  trial.finish();
  const EngineStatistics seen = trial.statistics();
  conclude("overlapped steps", trial, seen.overlapped_steps > 0,
           fmt::format("{} of {} launched before the step in front was read", seen.overlapped_steps, seen.steps));
}

// A constraint makes every step of its batch launch its layers and its sampling apart.
void Verifier::check_late_masks(Executor& executor) {
  TardyMaskRunner runner;
  Trial trial(executor, kOverlapping, baseline_, {}, &runner);
  for (const int index : kFew) {
    Request request = short_request(index);
    if (index % 2 == 0) {
      request.make_constraint = [tokens = executor.facts().vocabulary] { return std::make_unique<AnyToken>(tokens); };
    }
    trial.add(index, std::move(request));
  }
  for (; !trial.scheduler().idle(); trial.step()) runner.tick();
  const EngineStatistics seen = trial.statistics();
  conclude("sampling apart", trial, seen.steps_sampled_apart > 0 && seen.late_masks > 0,
           fmt::format("{} of {} steps launched sampling after their layers; {} masks came late",
                       seen.steps_sampled_apart, seen.steps, seen.late_masks));
}

void Verifier::check_chunks(Executor& executor, int rows) {
  EngineOptions options = kPlain;
  options.step_rows = rows;
  Trial trial(executor, options, baseline_);
  for (const int index : kFew) {
    Request request = short_request(index);
    request.max_tokens = 2;
    if (length(request.prompt) <= rows * kMostChunks) trial.run(index, request);
  }
  const EngineStatistics seen = trial.statistics();
  conclude(fmt::format("chunks of {}", rows), trial,
           seen.most_rows_in_step == std::min(rows, executor.facts().max_step_rows),
           fmt::format("{} tokens in {} steps of up to {}", seen.computed_tokens, seen.steps, seen.most_rows_in_step));
}

void Verifier::check_cache(Executor& executor) {
  const auto check = [&](const std::string& name, const std::function<int(int prompt_tokens)>& primed) {
    Trial trial(executor, kCaching, baseline_);
    int64_t expected = 0;
    int64_t total = 0;
    for (const int index : kFew) {
      Request request = short_request(index);
      request.cache_salt = std::to_string(index);
      const int tokens = length(request.prompt);
      if (primed(tokens) > 0) trial.run(Trial::kUncompared, first_tokens(request, primed(tokens)));
      trial.run(index, request);
      expected += std::min(primed(tokens), tokens - 1);
      total += tokens;
    }
    const int64_t cached = trial.statistics().cached_prompt_tokens;
    // A checkpoint that the prompt's last chunk was too short for costs a few tokens.
    conclude(name, trial, cached <= expected && cached >= expected * 9 / 10,
             fmt::format("{} of {} prompt tokens came from the cache", cached, total));
  };
  check("cold cache", [](int /*tokens*/) { return 0; });
  check("partial cache", [](int tokens) { return tokens / 2; });
  check("full cache", [](int tokens) { return tokens; });
}

void Verifier::check_cached_reply(Executor& executor) {
  Trial trial(executor, kCaching, baseline_);
  int64_t reused = 0;
  for (const int index : kFew) {
    if (index == kPenalized) continue;  // Its penalties tell the reply from the prompt.
    Request request = short_request(index);
    const int prompt_tokens = length(request.prompt);
    request.cache_salt = std::to_string(index);
    request.max_tokens /= 2;
    trial.run(index, request);
    for (const auto& [position, seen] : trial.observed()) request.prompt.push_back(seen.token);
    const int64_t before = trial.statistics().cached_prompt_tokens;
    trial.run(index, request);
    reused += std::max<int64_t>(0, trial.statistics().cached_prompt_tokens - before - prompt_tokens);
  }
  conclude("cached reply", trial, reused > 0, fmt::format("{} generated tokens served as a prefix", reused));
}

void Verifier::check_choices(Executor& executor) {
  Trial trial(executor, kPlain, baseline_);
  Request greedy = short_request(0);
  greedy.choices = 3;
  trial.run(0, greedy);
  const EngineStatistics seen = trial.statistics();
  const int64_t prompt_rows = seen.computed_tokens - seen.generated_tokens;
  conclude("shared prefill", trial, prompt_rows <= length(greedy.prompt),
           fmt::format("{} choices read one prompt of {} tokens", greedy.choices, greedy.prompt.size()));
}

void Verifier::check_host_tier(Executor& executor) {
  const std::string name = "host tier";
  const ExecutorFacts& facts = executor.facts();
  if (facts.capacity.host_pages == 0 && facts.capacity.host_slots == 0) return pass_over(name, "there is none");
  const Request request = short_request(1);
  const int tokens = length(request.prompt);
  if (facts.has_slots && tokens < kShortestWorthOffloading + kMaxTentative) {
    return pass_over(name, "the prompts are too short to be moved there");
  }
  CrampedExecutor cramped(executor, ceil_div(tokens + request.max_tokens, kPageTokens), 2);
  Trial trial(cramped, kCaching, baseline_);
  trial.run(Trial::kUncompared, first_tokens(request, tokens));
  trial.run(Trial::kUncompared,
            {.prompt = RandomTokens(~options_.seed, facts.vocabulary).draw(tokens), .max_tokens = 2});
  trial.run(1, request);
  const EngineStatistics seen = trial.statistics();
  conclude(name, trial, seen.host_tier_loads > 0,
           fmt::format("{} pages and states went to host memory and back", seen.host_tier_loads));
}

void Verifier::check_drafts(Executor& executor, int draft_length) {
  EngineOptions options = kPlain;
  options.draft_length = draft_length;
  Trial trial(executor, options, baseline_,
              make_informed_drafter(baseline_, options_.seed, executor.facts().vocabulary));
  // One request by itself, since a back end may have kernels for just that, and then the others together.
  trial.run(0, short_request(0));
  for (const int index : kFew) {
    if (index > 0 && (index != 1 || draft_length % 3 == 0)) trial.add(index, short_request(index));
  }
  trial.finish();
  const EngineStatistics seen = trial.statistics();
  conclude(fmt::format("drafts of {}", draft_length), trial,
           seen.longest_draft == draft_length && seen.accepted_draft_tokens > 0 &&
               seen.accepted_draft_tokens < seen.drafted_tokens,
           describe_drafts(seen));
}

void Verifier::check_drafter(Executor& executor, Speculation speculation, const std::string& name) {
  if (speculation == Speculation::kMtp && !executor.facts().has_draft_head) {
    return pass_over(name, "the model has no MTP head");
  }
  EngineOptions options = kPlain;
  options.draft_length = 3;
  Trial trial(executor, options, baseline_, make_drafters(speculation, executor));
  for (const int index : kFew) trial.add(index, short_request(index));
  trial.finish();
  conclude(name, trial, trial.statistics().drafted_tokens > 0, describe_drafts(trial.statistics()));
}

void Verifier::check_preemption(Executor& executor, bool prefix_cache) {
  Trial trial(executor, prefix_cache ? kCaching : kPlain, baseline_);
  for (const int index : kFew) {
    trial.add(index, short_request(index));
    const int64_t target = trial.statistics().generated_tokens + 5;
    trial.scheduler().run_until([&] { return trial.statistics().generated_tokens >= target; });
    trial.scheduler().preempt_youngest();
    if (index % 2 == 1) trial.finish();
  }
  trial.finish();
  const EngineStatistics seen = trial.statistics();
  const int64_t recomputed = seen.computed_tokens - seen.prompt_tokens - seen.generated_tokens + seen.finished_requests;
  conclude(prefix_cache ? "preemption, cached" : "preemption", trial,
           seen.preemptions > 0 && (prefix_cache || recomputed > 0),
           fmt::format("{} preemptions; {} tokens computed again", seen.preemptions, recomputed));
}

void Verifier::check_graphs(Executor& executor, const std::function<int64_t()>& replayed_steps, bool replay) {
  const std::string name = replay ? "graphs on" : "graphs off";
  if (!replayed_steps) return pass_over(name, "this back end records no steps");
  EngineOptions options = kPlain;
  options.replay_graphs = replay;
  Trial trial(executor, options, baseline_);
  const int64_t before = replayed_steps();
  trial.run(0, short_request(0));
  for (const int index : kFew) trial.add(index, short_request(index));
  trial.finish();
  const int64_t replayed = replayed_steps() - before;
  conclude(name, trial, (replayed > 0) == replay,
           fmt::format("{} of {} steps were replayed", replayed, trial.statistics().steps));
}

void Verifier::check_scoring(Executor& executor) {
  Trial trial(executor, kPlain, baseline_);
  for (const int index : kFew) {
    Request request{.prompt = requests_[index].prompt, .max_tokens = 0, .score_prompt = true};
    for (const auto& [position, alone] : baseline_[index]) request.prompt.push_back(alone.token);
    trial.add(index, request);
  }
  trial.finish();
  const EngineStatistics seen = trial.statistics();
  conclude("scoring", trial, seen.generated_tokens == 0,
           fmt::format("the replies were read as prompts, in {} steps", seen.steps));
}

// Arrivals are staggered, so that micro-batches mix prompts with replies and their members change from step to step.
void Verifier::check_split(Executor& executor, const std::string& name) {
  Trial trial(executor, {.speculation = Speculation::kOff}, baseline_);
  for (int index = 0; index < options_.sequences; ++index) {
    trial.add(index, short_request(index));
    if (index % ceil_div(options_.sequences, kArrivalSteps) == 0) trial.step();
  }
  trial.finish();
  const auto* pipeline = dynamic_cast<const PipelineExecutor*>(&executor);
  if (pipeline == nullptr) return conclude(name, trial, true, "loaded again, with all layers on one device");
  const EngineStatistics seen = trial.statistics();
  conclude(name, trial, pipeline->cut_steps() > 0 && seen.overlapped_steps > 0,
           fmt::format("{} of {} steps passed through them as micro-batches", pipeline->cut_steps(), seen.steps));
}

void Verifier::check_variant(Executor& executor, const std::string& name, const std::string& evidence, bool slow) {
  constexpr int kTokensPastAPage = 7;
  Trial trial(executor, kPlain, baseline_);
  if (slow) {
    for (const int index : {0, 3}) {
      Request request = requests_[index];
      request.max_tokens = kTokensPastAPage;
      trial.add(index, request);
    }
  } else {
    trial.run(1, short_request(1));
    for (int index = 0; index < options_.sequences; ++index) {
      if (index != 1) trial.add(index, short_request(index));
    }
  }
  trial.finish();
  conclude(name, trial, true, evidence);
}

}  // namespace lockstep
