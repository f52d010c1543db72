#include "bench/kernel_timer.h"

#include <algorithm>
#include <atomic>

#include "engine/clock.h"

namespace lockstep {
namespace {

// A back end may run a step plainly once, and record it the next time, for each of two steps in flight.
constexpr int kWarmUpRounds = 4;

double seconds_per_call(Backend& backend, const KernelRun& run, int round, int program_id) {
  const std::vector<Step> steps = run.steps(round);
  const double start = steady_seconds();
  for (const Step& step : steps) {
    backend.launch(step, program_id, [&](Operations& ops) {
      for (int call = 0; call < run.calls; ++call) run.call(ops, call);
    });
    backend.collect();
  }
  return (steady_seconds() - start) / run.calls;
}

}  // namespace

std::vector<KernelTime> time_kernels(Backend& backend, const KernelGroup& group, int repetitions) {
  // A recording names its resources, so no id may serve two runs.
  static std::atomic<int> next_program_id = 1;
  const int rounds = kWarmUpRounds + repetitions;
  const std::vector<KernelRun> runs = group.prepare(backend, rounds);
  const int count = static_cast<int>(runs.size());
  const int first_id = next_program_id.fetch_add(count);
  std::vector<std::vector<double>> samples(count);
  for (int round = 0; round < rounds; ++round) {
    for (int i = 0; i < count; ++i) {
      const double seconds = seconds_per_call(backend, runs[i], round, first_id + i);
      if (round >= kWarmUpRounds) samples[i].push_back(seconds);
    }
  }
  std::vector<KernelTime> times;
  for (int i = 0; i < count; ++i) {
    std::sort(samples[i].begin(), samples[i].end());
    times.push_back({group.name, runs[i].tokens, samples[i][repetitions / 2], runs[i].bytes, runs[i].flops});
  }
  return times;
}

}  // namespace lockstep
