#include "bench/model_bench.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "bench/profile.h"
#include "bench/step_timer.h"
#include "bench/workload_bench.h"
#include "engine/random_tokens.h"
#include "engine/scheduler.h"
#include "model/cost.h"
#include "session/fingerprint.h"

namespace lockstep {
namespace {

constexpr int kWarmUpTokens = 4;
constexpr int kFetchSteps = 64;
constexpr int kProfiledTokens = 16;
constexpr int kVerifyStepTokens = 4;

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

  void use_adapters(std::span<const std::shared_ptr<const Adapter>> adapters) { adapters_ = adapters; }

  // Returns once each prompt has its first token.
  void start(const std::vector<std::vector<TokenId>>& prompts, int max_tokens = std::numeric_limits<int>::max()) {
    replies_.assign(prompts.size(), 0);
    silent_ = length(prompts);
    for (size_t index = 0; index < prompts.size(); ++index) {
      Request request{.prompt = prompts[index], .sampling = sampling_, .seed = seed_++, .max_tokens = max_tokens};
      if (!adapters_.empty()) request.adapter = adapters_[index % adapters_.size()];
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
  std::span<const std::shared_ptr<const Adapter>> adapters_;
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

// What a step fetches, where some experts lie in host memory.
std::string add_expert_traffic(Load& load, Backend& backend, double step_seconds, Json& row) {
  const ExpertTraffic before = backend.expert_traffic();
  load.generate(kFetchSteps);
  const ExpertTraffic after = backend.expert_traffic();
  if (after.uses == before.uses) return {};
  const double hits =
      1 - static_cast<double>(after.misses - before.misses) / static_cast<double>(after.uses - before.uses);
  const double bytes = static_cast<double>(after.bytes - before.bytes) / kFetchSteps;
  row["expert_cache"] = {{"hit_rate", hits}, {"step_bytes", bytes}};
  return fmt::format("  {:.1f}% of experts were on the GPU; the others took {:.1f} MB a step, {:.1f} GB/s\n",
                     100 * hits, bytes / 1e6, bytes / step_seconds / 1e9);
}

std::string add_adapter_rate(int adapters, int rank, double rate, double base_rate, Json& row) {
  row["adapters"] = {{"count", adapters}, {"rank", rank}, {"tok_s", rate}, {"ratio", rate / base_rate}};
  return fmt::format("  {:<25} {:>10.1f} tok/s {:>9.3f} x\n", fmt::format("with {} LoRA of rank {}", adapters, rank),
                     rate, rate / base_rate);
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

ModelBench::ModelBench(const LoadedModel& loaded, const BenchSettings& settings, double load_seconds)
    : loaded_(loaded), settings_(settings), read_ceiling_(loaded.backend->measure_read_ceiling()) {
  json_ = {{"model", loaded.model.name},
           {"format", loaded.model.format},
           {"hardware", loaded.deployment.hardware()},
           {"fingerprint", fingerprint(loaded.hash, loaded.model)},
           {"load_s", load_seconds},
           {"read_ceiling_gb_s", read_ceiling_ / 1e9},
           {"prefill_tok_s", nullptr},
           {"decode_tok_s", nullptr},
           {"ceiling_share", nullptr}};
}

ModelBench::~ModelBench() = default;

std::string ModelBench::heading() const {
  return fmt::format("{} ({}) on {}\nloaded in {:.2f} s; read ceiling {:.1f} GB/s\n", loaded_.model.name,
                     loaded_.model.format, loaded_.deployment.hardware(), json_["load_s"].get<double>(),
                     read_ceiling_ / 1e9);
}

std::string ModelBench::prefill(int tokens) {
  Load load(loaded_, settings_, settings_.engine);
  load.require_room(1, tokens + 1);
  RandomTokens random(tokens, load.vocabulary());
  // A long prompt is many steps, so it needs neither a warm-up of its full length nor repeating.
  const int short_prompt = 4 * loaded_.plan.step_rows;
  load.seconds_to_first_token(random.draw(std::min(tokens, short_prompt)));
  std::vector<double> times(tokens > short_prompt ? 1 : settings_.repetitions);
  for (double& time : times) time = load.seconds_to_first_token(random.draw(tokens));
  Profile profile;
  if (settings_.profile) profile = load.profile([&] { load.seconds_to_first_token(random.draw(tokens)); });

  const double seconds = median(times);
  const double rate = tokens / seconds;
  const double teraflops = rate * static_cast<double>(prefill_flops_per_token(loaded_.model)) / 1e12;
  if (json_["prefill_tok_s"].is_null()) json_["prefill_tok_s"] = rate;
  Json& row = json_["prefill"].emplace_back(
      Json{{"tokens", tokens}, {"tok_s", rate}, {"seconds", seconds}, {"tflop_s", teraflops}});
  std::string text = fmt::format("prefill {:>12} tokens {:>10.1f} tok/s {:>9.2f} ms       {:.4g} TFLOP/s in GEMMs\n",
                                 tokens, rate, seconds * 1e3, teraflops);
  if (!settings_.adapters.empty()) {
    load.use_adapters(settings_.adapters);
    load.seconds_to_first_token(random.draw(std::min(tokens, short_prompt)));
    for (double& time : times) time = load.seconds_to_first_token(random.draw(tokens));
    text += add_adapter_rate(1, loaded_.plan.adapter_rank, tokens / median(times), rate, row);
    if (settings_.profile) profile = load.profile([&] { load.seconds_to_first_token(random.draw(tokens)); });
  }
  return text + add_profile(profile, read_ceiling_, row);
}

std::string ModelBench::decode(int sequences, int depth, int tokens) {
  RandomTokens random(depth, loaded_.executor->facts().vocabulary);
  std::vector<std::vector<TokenId>> prompts(sequences, settings_.prompt);
  for (auto& prompt : prompts) {
    if (prompt.empty()) prompt = random.draw(std::max(depth, 1));
  }
  std::optional<Load> load(std::in_place, loaded_, settings_, settings_.engine);
  load->require_room(sequences, depth + tokens + 2 * kWarmUpTokens);
  const double rate = decode_rate(*load, prompts, tokens, settings_.repetitions);
  const double step_seconds = sequences / rate;
  const int64_t bytes = decode_step_bytes(loaded_.model, loaded_.plan.shape.kv_type, sequences, depth + tokens / 2);
  const double share = static_cast<double>(bytes) / step_seconds / read_ceiling_;
  Json row = {{"sequences", sequences}, {"depth", depth},      {"tok_s", rate},
              {"step_s", step_seconds}, {"step_bytes", bytes}, {"ceiling_share", share}};
  std::string text =
      fmt::format("decode {:>4} x {:>6} tokens {:>10.1f} tok/s {:>9.3f} ms/step  {:.1f}% of the ceiling\n", sequences,
                  depth, rate, step_seconds * 1e3, 100 * share);

  if (loaded_.plan.resident_experts > 0 && !loaded_.deployment.is_split())
    text += add_expert_traffic(*load, *loaded_.backend, step_seconds, row);
  if (!settings_.adapters.empty()) {
    load->use_adapters(settings_.adapters);
    text += add_adapter_rate(std::min(sequences, length(settings_.adapters)), loaded_.plan.adapter_rank,
                             decode_rate(*load, prompts, tokens, settings_.repetitions), rate, row);
  }
  Profile profile;
  if (settings_.profile) profile = load->profile([&] { load->generate(kProfiledTokens); });
  if (const Speculation speculation = settings_.engine.speculation; speculation != Speculation::kOff) {
    load.reset();
    load.emplace(loaded_, settings_, settings_.engine, make_drafters(speculation, *loaded_.executor));
    const double with = decode_rate(*load, prompts, tokens, settings_.repetitions);
    const EngineStatistics seen = load->statistics();
    row["speculation"] = {{"tok_s", with},
                          {"speed_up", with / rate},
                          {"drafted", seen.drafted_tokens},
                          {"accepted", seen.accepted_draft_tokens}};
    text += fmt::format("  with speculation          {:>10.1f} tok/s {:>9.3f} x        {} of {} drafts accepted\n",
                        with, with / rate, seen.accepted_draft_tokens, seen.drafted_tokens);
  }
  if (json_["decode_tok_s"].is_null()) {
    json_["decode_tok_s"] = rate;
    json_["ceiling_share"] = share;
  }
  return text + add_profile(profile, read_ceiling_, json_["decode"].emplace_back(std::move(row)));
}

std::string ModelBench::verify_step(int depth) {
  const int pairs = std::min(8 * settings_.repetitions, 64);
  const int vocabulary = loaded_.executor->facts().vocabulary;
  bool drafting = false;
  Drafters drafters;
  drafters.push_back(std::make_unique<SwitchedDrafter>(drafting, vocabulary));
  EngineOptions options = settings_.engine;
  options.draft_length = kVerifyStepTokens - 1;
  options.overlap_steps = false;
  Load load(loaded_, settings_, options, std::move(drafters));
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
  const double plain_seconds = median(plain);
  const double seconds = median(verifying);
  const double ratio = seconds / plain_seconds;
  json_["verify_step"].push_back(
      {{"depth", depth}, {"plain_s", plain_seconds}, {"verify_s", seconds}, {"ratio", ratio}});
  return fmt::format("verify  {:>12} tokens {:>10.3f} x     {:>9.3f} ms for {} tokens, {:.3f} ms for 1\n", depth, ratio,
                     seconds * 1e3, kVerifyStepTokens, plain_seconds * 1e3);
}

std::string ModelBench::wide_step(int depth, int tokens) {
  const auto seconds_of = [&](StepSize size) {
    return median(time_steps(*loaded_.executor, size, depth, kTimedWideSteps));
  };
  const double plain = seconds_of({});
  const double together = seconds_of({.tokens = tokens});
  const double apart = seconds_of({.sequences = tokens});
  json_["wide_step"].push_back(
      {{"depth", depth}, {"tokens", tokens}, {"plain_s", plain}, {"one_sequence_s", together}, {"sequences_s", apart}});
  const auto line = [&](double seconds, const char* where) {
    return fmt::format("step    {:>12} tokens {:>10.3f} x     {:>9.3f} ms for {} tokens {}, {:.3f} ms for 1\n", depth,
                       seconds / plain, seconds * 1e3, tokens, where, plain * 1e3);
  };
  return line(together, "of one sequence") + line(apart, "of a sequence each");
}

std::string ModelBench::workload(const Workload& workload) {
  if (!workloads_) workloads_ = std::make_unique<WorkloadBench>(loaded_, settings_, read_ceiling_);
  return workloads_->measure(workload, json_["workloads"]);
}

std::string ModelBench::second_turn(int tokens) {
  constexpr int kReplyOpening = 2;
  constexpr int kReply = 16;
  constexpr int kNewTokens = 192;  // the reply as the template replays it, and the next message
  Load load(loaded_, settings_, settings_.engine, make_drafters(settings_.engine.speculation, *loaded_.executor));
  load.require_room(1, tokens + kNewTokens + kReply);
  RandomTokens random(tokens, load.vocabulary());
  load.seconds_to_first_token(random.draw(std::min(tokens, loaded_.plan.step_rows)));

  std::vector<TokenId> first = random.draw(tokens);
  const double cold = load.seconds_to_first_token(first, kReply);
  first.resize(std::max(tokens - kReplyOpening, 1));
  std::vector<double> times(settings_.repetitions);
  int64_t cached = 0;
  for (double& time : times) {
    load.seconds_to_first_token(random.draw(kNewTokens), kReply);
    const int64_t cached_before = load.statistics().cached_prompt_tokens;
    time = load.seconds_to_first_token(random.extend(first, kNewTokens));
    cached = load.statistics().cached_prompt_tokens - cached_before;
  }
  const double warm = median(times);
  json_["second_turn"].push_back(
      {{"tokens", tokens}, {"cached_tokens", cached}, {"cold_s", cold}, {"warm_s", warm}, {"speed_up", cold / warm}});
  return fmt::format(
      "turn 2  {:>12} tokens {:>10.1f} x     {:>9.2f} ms to the first token, {:.1f} ms cold; {} cached\n", tokens,
      cold / warm, warm * 1e3, cold * 1e3, cached);
}

}  // namespace lockstep
