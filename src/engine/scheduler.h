#pragma once

#include <array>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "engine/adapter_slots.h"
#include "engine/engine_options.h"
#include "engine/fair_shares.h"
#include "engine/mask_job.h"
#include "engine/picture_queue.h"
#include "engine/speculator.h"
#include "engine/statistics.h"
#include "engine/step_builder.h"
#include "engine/tenant_usage.h"

namespace lockstep {

class DiskCache;

// Turns requests into steps and steps' results into events. It has no thread and no lock: Engine adds those, and
// `verify` and the tests drive it directly to control what happens between which steps.
class Scheduler {
 public:
  Scheduler(Executor& executor, const EngineOptions& options);
  // The runner must outlive the scheduler. With none, constraints are called on the caller's thread.
  Scheduler(Executor& executor, const EngineOptions& options, Drafters drafters, SecondsClock clock = steady_seconds,
            MaskRunner* mask_runner = nullptr);
  Scheduler(const Scheduler&) = delete;
  Scheduler& operator=(const Scheduler&) = delete;
  ~Scheduler();

  int context() const { return context_; }
  int vocabulary() const { return executor_.facts().vocabulary; }
  int max_sequences() const { return max_running_; }
  const RoutingShape& routing() const { return executor_.facts().routing; }

  void validate(const Request& request) const { lockstep::validate(request, executor_.facts(), context_); }
  // The request must be valid.
  void add(RequestId id, Request request, EventSink sink);
  // With no choice, cancels them all.
  void cancel(RequestId id, std::optional<int> choice = {});
  void cancel_all(FinishReason reason = FinishReason::kCancelled);
  // Waits for the steps in flight.
  void collect_all();
  // Waits for the step in flight, then sends the youngest running sequence back to the queue, as a lack of memory does.
  void preempt_youngest();
  // Calls `change` with no step outstanding. Nothing that was computed before is used again, even if it throws:
  // running sequences go back to the queue, and start over from their tokens.
  void change_weights(const std::function<void()>& change);
  // Marks the tokens that follow. No sequence may be running: a prompt that is being scored starts over.
  void set_weights(const WeightsVersion& weights);

  bool idle() const { return unfinished_.empty() && in_flight_.empty(); }
  // Launches a step or its outputs, collects one, or both. With nothing to do but wait for a mask, it does that.
  // If the executor throws, the running sequences end with its message.
  void advance();
  // Set for good once the executor fails even without a request. Every request, and any added later, ends with it.
  const std::optional<std::string>& device_failure() const { return device_failure_; }
  // Calls the sinks, which must not call this scheduler.
  void deliver_events();
  // Advances and delivers until `done` says so or nothing is left to do.
  void run_until(const std::function<bool()>& done);
  // Collects the steps in flight and delivers their events.
  void settle();

  // Whether finished sequences are still to be saved to the cache folder, which advance() does even when idle.
  bool has_unsaved() const;
  // Does so now, for a few seconds at most.
  void save_all();

  EngineStatistics statistics() const;
  const TenantUsage& waiting_requests() const { return waiting_requests_; }
  // Throws if a page, slot or place is lost or has two owners.
  void check_memory() const;

 private:
  // One tenant's waiting sequences, in order of arrival.
  struct Queue {
    std::deque<SequencePtr> sequences;
    uint64_t since = 0;  // the tick at which it was made, or a sequence of the tenant last started or stopped
  };
  // A tenant with waiting sequences, while one step is planned.
  struct Applicant {
    int running = 0;
    int64_t backlog = 0;  // prompt tokens that its running sequences have yet to read
    int overtaking_rows = 0;
    int next = 0;  // in its queue
  };
  enum class Admission : uint8_t { kAdmitted, kRefused, kAfterCollecting };

  bool may_overlap();
  bool launch_step();
  void launch(StepRecord record);
  void share_progress(Sequence& sequence);
  bool reserve_decode_pages();
  int rows_for_prefill(int decode_rows) const;
  void add_prefills(int rows);
  int add_prompts(const std::vector<SequencePtr>& prompts, int rows);
  int add_chunk(const SequencePtr& sequence, int most_rows);
  int fit_to_two_way_spans(const SequencePtr& sequence, int rows);

  bool admit_waiting(int prefill_rows);
  Admission admit_next(int tenant, Applicant& applicant, int prefill_rows);
  AdapterSlots::Room room_for_adapter(const Sequence& sequence);
  PrefixCache::Hit find_prefix(const Sequence& sequence) const;
  bool should_wait_for_prefix(const Sequence& sequence, const PrefixCache::Hit& hit) const;
  const FairShares& shares();
  void start(const SequencePtr& sequence, const PrefixCache::Hit& hit);
  void preempt(SequencePtr sequence);
  void enqueue(const SequencePtr& sequence);
  void dequeue(const SequencePtr& sequence);

  std::string fingerprint() const { return weights_ == nullptr ? "" : weights_->fingerprint; }
  void begin_restoring(Sequence& sequence);
  void restore();
  bool is_restoring() const;

  std::optional<RecordKind> score_records(const Sequence& sequence) const;
  int first_row_to_score(const Sequence& sequence) const;
  void report_recorded_scores(Sequence& sequence);
  void record_scores(const Sequence& sequence, const std::vector<OutputToken>& scores);
  bool follows_scored_prompt(const Sequence& follower);

  void begin_masking(const SequencePtr& sequence);
  void post_masks();
  void take_masks(double seconds);
  void apply_masks(const SequencePtr& sequence);
  bool can_resume_held() const;
  bool awaits_only_masks() const;
  bool outputs_due() const { return !in_flight_.empty() && in_flight_.back().outputs_due; }
  void await_masks(const StepRecord& record);
  void launch_outputs();

  void collect_layers();
  void collect_step();
  void apply(const StepEntry& entry, const StepResult& result);
  std::string take_prompt_outputs(const StepEntry& entry, const StepResult& result, Event& event) const;
  FinishReason take_draws(const StepEntry& entry, const StepResult& result, Event& event);
  void consult_constraint(const SequencePtr& sequence, Event& event);
  void report(const SequencePtr& sequence, Event event);
  void recheck(const SequencePtr& sequence, int sound_tokens);

  std::optional<RecordKind> expert_records(const Sequence& sequence) const;
  int first_row_to_route(const Sequence& sequence) const;
  void report_prompt_experts(Sequence& sequence, int first_row, std::span<const uint16_t> rows);
  void report_recorded_experts(Sequence& sequence);
  void take_routed_experts(const StepEntry& entry, const StepResult& result);
  std::vector<uint16_t> experts_of_draw(Sequence& sequence, int accepted_drafts) const;
  void record_routed_experts(Sequence& sequence);

  std::multimap<RequestId, SequencePtr>::iterator find_unfinished(const SequencePtr& sequence);
  void end_request(RequestId id, std::optional<int> choice, const Event& ending);
  void finish(const SequencePtr& sequence, Event event);
  void give_up_place(Sequence& sequence);
  void stop_running(Sequence& sequence);
  std::vector<SequencePtr> all_sequences() const;
  void recovering(const std::function<void()>& work);
  void recover(const std::string& message);
  void abandon_steps(const std::string& message);
  void fail_all(const std::string& message);

  Executor& executor_;
  EngineOptions options_;
  SecondsClock clock_;
  std::unique_ptr<PrefixCache> cache_;
  std::unique_ptr<DiskCache> disk_;  // null without a cache folder
  AdapterSlots adapter_slots_{executor_};
  Speculator speculator_;
  StepBuilder builder_;
  std::unique_ptr<MaskRunner> inline_mask_runner_ = make_inline_mask_runner();
  MaskRunner& mask_runner_;
  int context_;
  int step_rows_;
  int max_running_;
  int places_;  // the sequences that can run at once, counting their slots too
  PictureQueue pictures_{executor_.image_encoder(), step_rows_, options_.prefix_cache ? PictureQueue::kCacheBytes : 0};
  std::weak_ptr<Sequence> crowded_out_;  // its two-way span did not fit beside the last step's other rows

  std::map<int, Queue> waiting_;      // by tenant; none is empty
  std::vector<SequencePtr> running_;  // in order of arrival
  TenantUsage waiting_requests_;      // those of which no choice has started
  std::optional<FairShares> shares_;  // of `running_`, while admission needs them
  // The same sequences by request, so that cancelling one does not search the queue.
  std::multimap<RequestId, SequencePtr> unfinished_;
  std::deque<StepRecord> in_flight_;
  std::optional<StepRecord> collected_;  // the latest step, while drafts may still follow it
  std::vector<int> free_places_;
  std::vector<SequencePtr> masks_due_;  // whose jobs are yet to be posted
  double collected_at_ = 0;
  std::array<double, 2> decode_seconds_{};  // of the latest steps that had replies and no prompts
  uint64_t ticks_ = 0;                      // orders arrivals, admissions and the starts of waits
  int64_t weights_version_ = 0;
  const WeightsVersion* weights_ = nullptr;
  std::optional<std::string> device_failure_;
  std::vector<std::pair<std::shared_ptr<AcceptedRequest>, Event>> events_;
  EngineStatistics statistics_;
};

}  // namespace lockstep
