#include "bench/timeline.h"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <utility>

#include "engine/clock.h"
#include "engine/token_span.h"

namespace lockstep {
namespace {

const char* kind_of(Program program, const Step& step) {
  if (is_draft(program)) return "draft steps";
  if (program == Program::kTrunkOutputs) return "sampling apart";
  const auto decoding = std::ranges::count_if(
      step.sequences, [](const StepSequence& one) { return one.position > 0 && one.rows - one.tentative == 1; });
  if (decoding == 0) return "prefill steps";
  return decoding == std::ssize(step.sequences) ? "decode steps" : "mixed steps";
}

std::string kind_of_copy(const char* what, int from, int to, int on_device) {
  if (from >= on_device) return fmt::format("{} from the host", what);
  return fmt::format(fmt::runtime(to >= on_device ? "{} to the host" : "{} copied"), what);
}

struct Total {
  int count = 0;
  int64_t rows = 0;
  int recorded = 0;
  int replayed = 0;
  double seconds = 0;
  double host_seconds = 0;
};

std::string tabulate(const std::map<std::string, Total>& totals, double seconds, double idle) {
  std::string text = fmt::format("    {:<22} {:>6} {:>9} {:>10} {:>6} {:>10} {:>8} {:>8}\n", "on the device", "count",
                                 "mean rows", "ms", "share", "launch ms", "recorded", "replayed");
  for (const auto& [kind, total] : totals) {
    text += fmt::format("    {:<22} {:>6} {:>9} {:>10.1f} {:>5.1f}% {:>10.1f} {:>8} {:>8}\n", kind, total.count,
                        total.rows / total.count, total.seconds * 1e3, 100 * total.seconds / seconds,
                        total.host_seconds * 1e3, total.recorded, total.replayed);
  }
  return text + fmt::format("    {:<39} {:>10.1f} {:>5.1f}%\n", "idle", idle * 1e3, 100 * idle / seconds);
}

}  // namespace

Timeline::Timeline(Executor& executor, Backend& backend)
    : executor_(executor), backend_(backend), device_clock_(dynamic_cast<DeviceClock*>(&backend)) {}

void Timeline::mark_time() {
  if (device_clock_ != nullptr) {
    device_clock_->mark_time();
  } else {
    host_marks_.push_back(steady_seconds());
  }
}

template <class Work>
void Timeline::add(Entry entry, const Work& work) {
  if (!started_) return work();
  const int64_t recorded = recorded_steps();
  const int64_t replayed = backend_.replayed_steps();
  mark_time();
  const double start = steady_seconds();
  work();
  entry.host_seconds = steady_seconds() - start;
  mark_time();
  entry.recorded = recorded_steps() > recorded;
  entry.replayed = backend_.replayed_steps() > replayed;
  entries_.push_back(std::move(entry));
}

void Timeline::launch(Program program, const Step& step) {
  add({kind_of(program, step), length(step.tokens), length(step.sequences)}, [&] { executor_.launch(program, step); });
}

void Timeline::copy_page(int from, int to) {
  add({kind_of_copy("pages", from, to, facts().capacity.pages)}, [&] { executor_.copy_page(from, to); });
}

void Timeline::copy_slot(int from, int to) {
  add({kind_of_copy("slots", from, to, facts().capacity.slots)}, [&] { executor_.copy_slot(from, to); });
}

void Timeline::start() {
  started_ = true;
  mark_time();
}

std::string Timeline::finish(Json& row) {
  mark_time();
  started_ = false;
  // One at either end, and a pair for each entry.
  const std::vector<double> marks =
      device_clock_ != nullptr ? device_clock_->take_marks() : std::exchange(host_marks_, {});
  const double seconds = marks.back() - marks.front();
  double idle = seconds;
  std::map<std::string, Total> totals;
  auto mark = marks.begin() + 1;
  for (const Entry& entry : std::exchange(entries_, {})) {
    const double start = *mark++;
    const double taken = *mark++ - start;
    idle -= taken;
    Total& total = totals[entry.kind];
    ++total.count;
    total.rows += entry.rows;
    total.recorded += entry.recorded ? 1 : 0;
    total.replayed += entry.replayed ? 1 : 0;
    total.seconds += taken;
    total.host_seconds += entry.host_seconds;
    row["timeline"].push_back({{"kind", entry.kind},
                               {"start_s", start - marks.front()},
                               {"seconds", taken},
                               {"launch_s", entry.host_seconds},
                               {"rows", entry.rows},
                               {"sequences", entry.sequences},
                               {"recorded", entry.recorded},
                               {"replayed", entry.replayed}});
  }
  row["idle_s"] = idle;
  return tabulate(totals, seconds, idle);
}

}  // namespace lockstep
