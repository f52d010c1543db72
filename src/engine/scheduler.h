#pragma once

#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "engine/engine_options.h"
#include "engine/speculator.h"
#include "engine/statistics.h"
#include "engine/step_builder.h"

namespace lockstep {

// Turns requests into steps and steps' results into events. It has no thread and no lock: Engine adds those, and
// `verify` and the tests drive it directly to control what happens between which steps.
class Scheduler {
 public:
  Scheduler(Executor& executor, const EngineOptions& options);
  Scheduler(Executor& executor, const EngineOptions& options, Drafters drafters, SecondsClock clock = steady_seconds);
  Scheduler(const Scheduler&) = delete;
  Scheduler& operator=(const Scheduler&) = delete;
  ~Scheduler();

  int context() const { return context_; }
  int vocabulary() const { return executor_.facts().vocabulary; }
  int max_sequences() const { return max_running_; }

  // The request must be valid.
  void add(RequestId id, Request request, EventSink sink);
  // With no choice, cancels them all.
  void cancel(RequestId id, std::optional<int> choice = {});
  void cancel_all();
  // Waits for the step in flight, then sends the youngest running sequence back to the queue, as a lack of memory does.
  void preempt_youngest();

  bool idle() const { return waiting_.empty() && running_.empty() && in_flight_.empty(); }
  // Launches a step, collects one, or both. If the executor throws, every request ends with its message.
  void advance();
  // Calls the sinks, which must not call this scheduler.
  void deliver_events();
  // Advances and delivers until `done` says so or nothing is left to do.
  void run_until(const std::function<bool()>& done);
  // Collects the steps in flight and delivers their events.
  void settle();

  EngineStatistics statistics() const;
  // Throws if a page or slot is lost or has two owners.
  void check_memory() const;

 private:
  bool may_overlap();
  bool launch_step();
  void share_progress(Sequence& sequence);
  bool reserve_decode_pages();
  void preempt_last();
  void admit_waiting(int prefill_rows);
  void start(const SequencePtr& sequence, const PrefixCache::Hit& hit);
  void add_prefills(int rows);
  int add_chunk(const SequencePtr& sequence, int most_rows);

  void collect_step();
  void apply(const StepEntry& entry, const StepResult& result);
  FinishReason take_draws(const StepEntry& entry, const StepResult& result, Event& event);
  void end_request(RequestId id, std::optional<int> choice, const Event& ending);
  void finish(const SequencePtr& sequence, Event event);
  void stop_running(Sequence& sequence);
  std::vector<SequencePtr> all_sequences() const;
  void fail_all(const std::string& message);

  Executor& executor_;
  EngineOptions options_;
  SecondsClock clock_;
  std::unique_ptr<PrefixCache> cache_;
  Speculator speculator_;
  StepBuilder builder_;
  int context_;
  int step_rows_;
  int max_running_;

  std::deque<SequencePtr> waiting_;   // both in order of arrival
  std::vector<SequencePtr> running_;  //
  // The same sequences by request, so that cancelling one does not search the queue.
  std::multimap<RequestId, SequencePtr> unfinished_;
  std::deque<StepRecord> in_flight_;
  std::optional<StepRecord> collected_;  // the latest step, while drafts may still follow it
  double collected_at_ = 0;
  uint64_t arrivals_ = 0;
  std::vector<std::pair<std::shared_ptr<AcceptedRequest>, Event>> events_;
  EngineStatistics statistics_;
};

}  // namespace lockstep
