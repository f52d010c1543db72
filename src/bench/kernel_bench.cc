#include "bench/kernel_bench.h"

#include <algorithm>
#include <utility>

#include "engine/clock.h"

namespace lockstep {
namespace {

// A back end may run a step plainly once, and record it the next time, for each of two steps in flight.
constexpr int kWarmUpRounds = 4;

double seconds_per_call(Backend& backend, KernelRun& run, int program_id) {
  const double start = steady_seconds();
  for (const Step& step : run.steps) run_calls(backend, step, run.calls, run.call, program_id);
  const double seconds = (steady_seconds() - start) / run.calls;
  for (StepSequence& sequence : run.steps.front().sequences) sequence.position += run.advances ? sequence.rows : 0;
  return seconds;
}

}  // namespace

void run_calls(Backend& backend, const Step& step, int calls, const KernelCall& call, int program_id) {
  backend.launch(step, program_id, [&](Operations& ops) {
    for (int number = 0; number < calls; ++number) call(ops, number);
  });
  backend.collect();
}

KernelBench::KernelBench(Backend& backend) : info_(backend.info()), ceiling_(backend.measure_read_ceiling()) {
  json_ = {{"backend", info_.name}, {"hardware", info_.hardware}, {"read_ceiling_gb_s", ceiling_ / 1e9}};
  json_["kernels"] = Json::array();
}

std::string KernelBench::heading() const {
  return fmt::format("{} back end, {}; read ceiling {:.1f} GB/s\n{:34} {:>6} {:>10} {:>8} {:>8} {:>8}\n", info_.name,
                     info_.hardware, ceiling_ / 1e9, "kernel", "tokens", "us", "GB/s", "ceiling", "TFLOP/s");
}

std::string KernelBench::time(Backend& backend, const KernelGroup& group, int repetitions) {
  const int rounds = kWarmUpRounds + repetitions;
  std::vector<KernelRun> runs = group.prepare(backend, rounds);
  const int count = static_cast<int>(runs.size());
  const int first_id = std::exchange(next_program_id_, next_program_id_ + count);
  std::vector<std::vector<double>> samples(count);
  for (int round = 0; round < rounds; ++round) {
    for (int i = 0; i < count; ++i) {
      const double seconds = seconds_per_call(backend, runs[i], first_id + i);
      if (round >= kWarmUpRounds) samples[i].push_back(seconds);
    }
  }
  std::string lines;
  for (int i = 0; i < count; ++i) {
    std::ranges::sort(samples[i]);
    const double seconds = samples[i][repetitions / 2];
    const double rate = runs[i].bytes / seconds;
    const double teraflops = runs[i].flops / seconds / 1e12;
    lines += fmt::format("{:34} {:6} {:10.2f} {:8.1f} {:7.0f}% {:8.3f}\n", group.name, runs[i].tokens, seconds * 1e6,
                         rate / 1e9, 100 * rate / ceiling_, teraflops);
    json_["kernels"].push_back({{"name", group.name},
                                {"tokens", runs[i].tokens},
                                {"microseconds", seconds * 1e6},
                                {"gb_s", rate / 1e9},
                                {"ceiling_share", rate / ceiling_},
                                {"tflop_s", teraflops}});
  }
  return lines;
}

}  // namespace lockstep
