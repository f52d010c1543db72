#include "bench/workload_bench.h"

#include <algorithm>
#include <chrono>
#include <memory>
#include <thread>
#include <utility>

#include "bench/profile.h"

namespace lockstep {
namespace {

constexpr int kWarmUpTokens = 4;

Json percentiles_in_ms(std::vector<double> seconds) {
  if (seconds.empty()) return nullptr;
  std::ranges::sort(seconds);
  const auto at = [&](size_t percent) { return 1e3 * seconds[(seconds.size() - 1) * percent / 100]; };
  return {{"p50", at(50)}, {"p99", at(99)}, {"max", at(100)}};
}

std::string describe_latency(const char* what, const Json& ms) {
  if (ms.is_null()) return {};
  return fmt::format("  {:<19} {:>9.1f} ms at the median, {:.1f} at p99, {:.1f} at most\n", what,
                     ms["p50"].get<double>(), ms["p99"].get<double>(), ms["max"].get<double>());
}

}  // namespace

WorkloadBench::WorkloadBench(const LoadedModel& loaded, const BenchSettings& settings, double read_ceiling)
    : backend_(*loaded.backend),
      settings_(settings),
      read_ceiling_(read_ceiling),
      timeline_(*loaded.executor, *loaded.backend),
      scheduler_(timeline_, loaded.suit(settings.engine)),
      tokens_(1, scheduler_.vocabulary()) {
  // Loads the kernels that one token did not.
  run({.requests = 1,
       .prompt_tokens = std::max(1, std::min(loaded.plan.step_rows, scheduler_.context() - kWarmUpTokens)),
       .reply_tokens = std::min(kWarmUpTokens, scheduler_.context() - 1)});
  Json unused;
  if (settings_.timeline) timeline_.finish(unused);
}

WorkloadBench::Run WorkloadBench::run(const Workload& workload) {
  if (workload.prompt_tokens + workload.reply_tokens > scheduler_.context()) {
    fail("{} needs a context of {} tokens", workload.name, workload.prompt_tokens + workload.reply_tokens);
  }
  std::vector<WorkloadRequest> requests = draw_requests(workload, tokens_);
  Run result;
  std::string error;
  if (settings_.timeline) timeline_.start();
  const double start = steady_seconds();
  const auto now = [&] { return steady_seconds() - start; };
  const auto sink_from = [&](double arrival) {
    return [&, latest = arrival, begun = false](const Event& event) mutable {
      if (event.finish == FinishReason::kError) error = event.error;
      for (size_t token = 0; token < event.tokens.size(); ++token) {
        result.seconds = now();
        const double waited = result.seconds - std::exchange(latest, result.seconds);
        (std::exchange(begun, true) ? result.later_tokens : result.first_token).push_back(waited);
        ++result.reply_tokens;
      }
    };
  };
  for (WorkloadRequest& next : requests) {
    scheduler_.run_until([&] { return now() >= next.arrival; });
    std::this_thread::sleep_for(std::chrono::duration<double>(next.arrival - now()));
    result.prompt_tokens += length(next.prompt);
    const RequestId id = ++last_id_;
    scheduler_.add(id,
                   {.prompt = std::move(next.prompt),
                    .sampling = settings_.workload_sampling,
                    .seed = id,
                    .max_tokens = next.reply_tokens},
                   sink_from(next.arrival));
  }
  scheduler_.run_until([] { return false; });
  scheduler_.deliver_events();
  if (!error.empty()) throw Error(error);
  return result;
}

std::string WorkloadBench::measure(const Workload& workload, Json& rows) {
  struct Measured {
    double seconds;
    Json row;
    std::string text;
  };
  std::vector<Measured> all;
  for (int repetition = 0; repetition < settings_.repetitions; ++repetition) {
    const EngineStatistics before = scheduler_.statistics();
    if (settings_.profile) backend_.start_profile();
    const Run seen = run(workload);
    const EngineStatistics after = scheduler_.statistics();
    // A workload without replies is judged by its prompts.
    const auto counted = static_cast<double>(workload.reply_tokens == 1 ? seen.prompt_tokens : seen.reply_tokens);
    Json row = {{"name", workload.name},
                {"requests", workload.requests},
                {"prompt_tokens", seen.prompt_tokens},
                {"cached_tokens", after.cached_prompt_tokens - before.cached_prompt_tokens},
                {"reply_tokens", seen.reply_tokens},
                {"seconds", seen.seconds},
                {"tok_s", counted / seen.seconds},
                {"steps", after.steps - before.steps},
                {"preemptions", after.preemptions - before.preemptions},
                {"first_token_ms", percentiles_in_ms(seen.first_token)},
                {"later_token_ms", percentiles_in_ms(seen.later_tokens)}};
    std::string text = fmt::format("{:<20} {:>17.1f} tok/s {:>9.3f} s        {} x ({}, {}) tokens on average\n",
                                   workload.name, counted / seen.seconds, seen.seconds, workload.requests,
                                   seen.prompt_tokens / workload.requests, seen.reply_tokens / workload.requests);
    text += describe_latency("first token", row["first_token_ms"]);
    text += describe_latency("each later token", row["later_token_ms"]);
    if (settings_.timeline) text += timeline_.finish(row);
    if (settings_.profile) {
      text +=
          add_profile({static_cast<int>(after.steps - before.steps), backend_.finish_profile()}, read_ceiling_, row);
    }
    all.push_back({seen.seconds, std::move(row), std::move(text)});
  }
  std::ranges::sort(all, {}, &Measured::seconds);
  Measured& median = all[(all.size() - 1) / 2];
  rows.push_back(std::move(median.row));
  return median.text;
}

}  // namespace lockstep
