#include "bench/measure.h"

#include <algorithm>
#include <utility>

#include "engine/random_tokens.h"
#include "engine/scheduler.h"
#include "model/cost.h"

namespace lockstep {
namespace {

constexpr int kWarmUpTokens = 4;
constexpr int kFetchSteps = 64;
constexpr int kProfiledTokens = 16;

double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return (values[values.size() / 2] + values[(values.size() - 1) / 2]) / 2;
}

// A scheduler with an empty cache, and the requests that a measurement gives it.
class Load {
 public:
  Load(const LoadedModel& loaded, const BenchSettings& settings, const EngineOptions& options, Drafters drafters = {})
      : backend_(*loaded.backend),
        sampling_(settings.sampling),
        scheduler_(*loaded.executor, loaded.suit(options), std::move(drafters)) {}

  void require_room(int sequences, int tokens) const {
    const int64_t pages = int64_t{sequences} * (ceil_div(tokens, kPageTokens) + 1);
    if (tokens > scheduler_.context() || sequences > scheduler_.max_sequences() ||
        (sequences > 1 && pages > statistics().total_pages)) {
      fail("{} x {} tokens do not fit the cache", sequences, tokens);
    }
  }

  // Returns once each prompt has its first token.
  void start(const std::vector<std::vector<TokenId>>& prompts, int max_tokens = std::numeric_limits<int>::max()) {
    replies_.assign(prompts.size(), 0);
    silent_ = length(prompts);
    for (size_t index = 0; index < prompts.size(); ++index) {
      Request request{.prompt = prompts[index], .sampling = sampling_, .seed = seed_++, .max_tokens = max_tokens};
      scheduler_.validate(request);
      scheduler_.add(index, std::move(request), [this, index](Event&& event) {
        if (event.finish == FinishReason::kError) throw Error(event.error);
        if (replies_[index] == 0 && !event.tokens.empty()) --silent_;
        replies_[index] += length(event.tokens);
        generated_ += length(event.tokens);
      });
    }
    scheduler_.run_until([&] { return silent_ == 0; });
  }

  // Lets the sequences gain `tokens` each on average, and returns their tokens per second.
  double generate(int tokens) {
    const int64_t before = generated_;
    const double start = steady_seconds();
    scheduler_.run_until([&] { return generated_ - before >= int64_t{tokens} * length(replies_); });
    return static_cast<double>(generated_ - before) / (steady_seconds() - start);
  }

  void stop() {
    scheduler_.cancel_all();
    scheduler_.settle();
  }

  double seconds_to_first_token(const std::vector<TokenId>& prompt, int max_tokens = 1) {
    const double start_time = steady_seconds();
    start({prompt}, max_tokens);
    const double seconds = steady_seconds() - start_time;
    scheduler_.run_until([] { return false; });
    return seconds;
  }

  template <class Work>
  Profile profile(const Work& work) {
    scheduler_.settle();
    const int64_t before = statistics().steps;
    backend_.start_profile();
    work();
    scheduler_.settle();
    return {static_cast<int>(statistics().steps - before), backend_.finish_profile()};
  }

  int vocabulary() const { return scheduler_.vocabulary(); }
  EngineStatistics statistics() const { return scheduler_.statistics(); }

 private:
  Backend& backend_;
  SamplingSettings sampling_;
  Scheduler scheduler_;
  std::vector<int> replies_;
  int silent_ = 0;
  int64_t generated_ = 0;
  uint64_t seed_ = 0;
};

// Repetitions after the first find their prompts in the prefix cache, so they cost little more than their decoding.
double decode_rate(Load& load, const std::vector<std::vector<TokenId>>& prompts, int tokens, int repetitions) {
  std::vector<double> rates;
  for (int repetition = 0; repetition < repetitions; ++repetition) {
    load.stop();
    load.start(prompts);
    load.generate(kWarmUpTokens);
    rates.push_back(load.generate(tokens));
  }
  return median(rates);
}

// Drafts arbitrary tokens while it is switched on.
class SwitchedDrafter final : public Drafter {
 public:
  explicit SwitchedDrafter(const bool& on, int vocabulary) : on_(on), random_(1, vocabulary) {}
  float confidence(Sequence& /*sequence*/) override { return on_ ? 1 : 0; }
  void draft(std::span<const DraftTask> tasks) override {
    for (const DraftTask& task : tasks) task.sequence->drafts = random_.draw(task.wanted);
  }
  void learn(Sequence& /*sequence*/, int /*drafted*/, int /*accepted*/) override {}
  bool follows_model() const override { return false; }

 private:
  const bool& on_;
  RandomTokens random_;
};

}  // namespace

PrefillResult measure_prefill(const LoadedModel& loaded, const BenchSettings& settings, int tokens) {
  Load load(loaded, settings, settings.engine);
  load.require_room(1, tokens + 1);
  RandomTokens random(tokens, load.vocabulary());
  // A long prompt is many steps, so it needs neither a warm-up of its full length nor repeating.
  const int short_prompt = 4 * loaded.plan.step_rows;
  load.seconds_to_first_token(random.draw(std::min(tokens, short_prompt)));
  std::vector<double> seconds(tokens > short_prompt ? 1 : settings.repetitions);
  for (double& time : seconds) time = load.seconds_to_first_token(random.draw(tokens));
  PrefillResult result{.tokens = tokens, .seconds = median(seconds)};
  if (settings.profile) result.profile = load.profile([&] { load.seconds_to_first_token(random.draw(tokens)); });
  return result;
}

DecodeResult measure_decode(const LoadedModel& loaded, const BenchSettings& settings, int sequences, int depth,
                            int tokens) {
  RandomTokens random(depth, loaded.executor->facts().vocabulary);
  std::vector<std::vector<TokenId>> prompts(sequences, settings.prompt);
  for (auto& prompt : prompts) {
    if (prompt.empty()) prompt = random.draw(std::max(depth, 1));
  }
  DecodeResult result{
      .sequences = sequences,
      .depth = depth,
      .step_bytes = decode_step_bytes(loaded.model, loaded.plan.shape.kv_type, sequences, depth + tokens / 2)};
  {
    Load load(loaded, settings, settings.engine);
    load.require_room(sequences, depth + tokens + 2 * kWarmUpTokens);
    result.tokens_per_second = decode_rate(load, prompts, tokens, settings.repetitions);
    if (loaded.plan.resident_experts > 0) {
      const ExpertTraffic before = loaded.backend->expert_traffic();
      result.fetch_steps = kFetchSteps;
      load.generate(kFetchSteps);
      const ExpertTraffic after = loaded.backend->expert_traffic();
      result.fetched = {after.uses - before.uses, after.misses - before.misses, after.bytes - before.bytes};
    }
    if (settings.profile) result.profile = load.profile([&] { load.generate(kProfiledTokens); });
  }
  if (settings.engine.speculation != Speculation::kOff) {
    Load load(loaded, settings, settings.engine, make_drafters(settings.engine.speculation, *loaded.executor));
    const double rate = decode_rate(load, prompts, tokens, settings.repetitions);
    result.speculated = {rate, load.statistics().drafted_tokens, load.statistics().accepted_draft_tokens};
  }
  return result;
}

VerifyStepResult measure_verify_step(const LoadedModel& loaded, const BenchSettings& settings, int depth) {
  const int pairs = std::min(8 * settings.repetitions, 64);
  const int vocabulary = loaded.executor->facts().vocabulary;
  bool drafting = false;
  Drafters drafters;
  drafters.push_back(std::make_unique<SwitchedDrafter>(drafting, vocabulary));
  EngineOptions options = settings.engine;
  options.draft_length = kVerifyStepTokens - 1;
  options.overlap_steps = false;
  Load load(loaded, settings, options, std::move(drafters));
  load.require_room(1, depth + 2 * (pairs + kVerifyStepTokens));
  load.start({RandomTokens(depth, vocabulary).draw(std::max(depth, 1))});

  std::vector<double> plain;
  std::vector<double> verifying;
  for (int step = 0; step < 2 * pairs; ++step) {
    drafting = step % 2 == 1;
    const double start = steady_seconds();
    load.generate(1);
    (drafting ? verifying : plain).push_back(steady_seconds() - start);
  }
  return {depth, median(plain), median(verifying)};
}

SecondTurnResult measure_second_turn(const LoadedModel& loaded, const BenchSettings& settings, int tokens) {
  constexpr int kReplyOpening = 2;
  constexpr int kReply = 16;
  constexpr int kNewTokens = 192;  // the reply as the template replays it, and the next message
  Load load(loaded, settings, settings.engine, make_drafters(settings.engine.speculation, *loaded.executor));
  load.require_room(1, tokens + kNewTokens + kReply);
  RandomTokens random(tokens, load.vocabulary());
  load.seconds_to_first_token(random.draw(std::min(tokens, loaded.plan.step_rows)));

  std::vector<TokenId> first = random.draw(tokens);
  SecondTurnResult result{.tokens = tokens, .cold_seconds = load.seconds_to_first_token(first, kReply)};
  first.resize(std::max(tokens - kReplyOpening, 1));
  std::vector<double> seconds(settings.repetitions);
  for (double& time : seconds) {
    load.seconds_to_first_token(random.draw(kNewTokens), kReply);
    const int64_t cached_before = load.statistics().cached_prompt_tokens;
    time = load.seconds_to_first_token(random.extend(first, kNewTokens));
    result.cached_tokens = static_cast<int>(load.statistics().cached_prompt_tokens - cached_before);
  }
  result.warm_seconds = median(seconds);
  return result;
}

}  // namespace lockstep
