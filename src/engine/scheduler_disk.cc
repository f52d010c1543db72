// The prefix cache on disk: sequences that resume from it, and what is saved to it.
#include <algorithm>
#include <thread>

#include "engine/disk_cache.h"
#include "engine/scheduler.h"

namespace lockstep {
namespace {

using namespace std::chrono_literals;

constexpr double kLongestFlushSeconds = 10;

bool has_restoration(const SequencePtr& sequence) { return sequence->restoration != nullptr; }

}  // namespace

// Scores and routed experts of skipped rows come from records, which are not on disk.
void Scheduler::begin_restoring(Sequence& sequence) {
  if (!disk_ || sequence.memory.shared.empty() || sequence.request().score_prompt || sequence.routed) return;
  sequence.restoration = disk_->find(fingerprint(), *sequence.job->scope, sequence.key(), sequence.memory.computed,
                                     length(sequence.tokens) - 1);
}

void Scheduler::restore() {
  const auto found = std::ranges::find_if(running_, has_restoration);
  if (found == running_.end()) return;
  Sequence& sequence = **found;
  const bool others_can_run = !in_flight_.empty() || !std::ranges::all_of(running_, has_restoration);
  const int before = sequence.memory.computed;
  if (!sequence.restoration->advance(sequence.memory, others_can_run ? 0ms : 1ms)) return;

  sequence.restoration.reset();
  const int reached = sequence.last_checkpoint = sequence.head_rows = sequence.memory.computed;
  statistics_.disk_cache_tokens += reached - before;
  if (sequence.choice == 0 && sequence.furthest == 0) {
    statistics_.cached_prompt_tokens += reached - std::exchange(sequence.job->cached_tokens, reached);
  }
}

bool Scheduler::is_restoring() const { return std::ranges::any_of(running_, has_restoration); }

bool Scheduler::has_unsaved() const { return disk_ && disk_->has_unsaved(); }

void Scheduler::save_all() {
  const double began = clock_();
  while (has_unsaved() && clock_() - began < kLongestFlushSeconds) {
    recovering([&] { disk_->save_some(*cache_); });
    std::this_thread::sleep_for(100us);
  }
}

}  // namespace lockstep
