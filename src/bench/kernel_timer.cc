#include "bench/kernel_timer.h"

#include <algorithm>
#include <atomic>
#include <numeric>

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

std::shared_ptr<Rows> normal_rows(Backend& backend, check::Random& random, RowsKind kind, int count, int width,
                                  int different) {
  check::Table table = random.normal_table(std::min(count, different), width);
  if (different < count) table = table.gather(random.indices(count, different));
  std::shared_ptr<Rows> rows = backend.make_rows(kind, count, width);
  backend.write_rows(table.values, *rows);
  return rows;
}

Step sequences_step(int sequences, int position, int rows, int pages_each) {
  Step step{.tokens = std::vector<TokenId>(static_cast<size_t>(sequences) * rows),
            .pages = std::vector<int32_t>(static_cast<size_t>(sequences) * pages_each)};
  std::iota(step.pages.begin(), step.pages.end(), 0);
  for (int i = 0; i < sequences; ++i) step.sequences.push_back({i * rows, rows, position, i * pages_each, i});
  return step;
}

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
