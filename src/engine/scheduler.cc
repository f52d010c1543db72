// How requests arrive and end. scheduler_admission.cc decides which sequences run, scheduler_planning.cc what goes
// into each step, scheduler_masks.cc deals with constraints, and scheduler_results.cc turns what comes back into
// events.
#include "engine/scheduler.h"

#include <algorithm>
#include <limits>

#include "engine/device_check.h"
#include "engine/disk_cache.h"
#include "model/adapters/adapter.h"

namespace lockstep {
namespace {

// The choices of one request share their prefill through the cache even when it is off for all else.
std::optional<CacheScope> cache_scope(RequestId id, const Request& request, bool prefix_cache,
                                      int64_t weights_version) {
  if (!prefix_cache && request.choices == 1) return std::nullopt;
  return CacheScope{prefix_cache ? request.cache_salt : std::to_string(id), weights_version,
                    request.adapter ? std::optional(request.adapter->hash) : std::nullopt};
}

std::unique_ptr<DiskCache> open_disk_cache(Executor& executor, const EngineOptions& options) {
  if (options.cache_folder.empty()) return nullptr;
  if (!options.prefix_cache) fail<UsageError>("a cache folder needs the prefix cache, which is turned off");
  const int64_t limit = options.cache_folder_limit > 0 ? options.cache_folder_limit : kUsualCacheFolderBytes;
  return std::make_unique<DiskCache>(executor, options.cache_folder, limit);
}

}  // namespace

Scheduler::Scheduler(Executor& executor, const EngineOptions& options)
    : Scheduler(executor, options, make_drafters(options.speculation, executor)) {}

Scheduler::Scheduler(Executor& executor, const EngineOptions& options, Drafters drafters, SecondsClock clock,
                     MaskRunner* mask_runner)
    : executor_(executor),
      options_(options),
      clock_(std::move(clock)),
      cache_(std::make_unique<PrefixCache>(executor)),
      disk_(open_disk_cache(executor, options)),
      speculator_(std::move(drafters), options.draft_length, clock_),
      builder_(executor.facts()),
      mask_runner_(mask_runner != nullptr ? *mask_runner : *inline_mask_runner_),
      context_(std::min(executor.facts().context, cache_->token_capacity())),
      step_rows_(options.step_rows > 0 ? std::min(options.step_rows, executor.facts().max_step_rows)
                                       : executor.facts().max_step_rows),
      max_running_(std::min(executor.facts().max_sequences, step_rows_)),
      places_(executor.facts().has_slots ? std::min(max_running_, executor.facts().capacity.slots) : max_running_) {
  for (int place = places_ - 1; place >= 0; --place) free_places_.push_back(place);
  executor.allow_replay(options.replay_graphs);
}

Scheduler::~Scheduler() { abandon_steps("the engine has stopped"); }

void Scheduler::add(RequestId id, Request request, EventSink sink) {
  const auto job = std::make_shared<AcceptedRequest>();
  job->id = id;
  job->scope = cache_scope(id, request, options_.prefix_cache, weights_version_);
  for (const EmbeddedSpan& span : request.spans) job->span_keys.push_back({span.first, span.rows, span.hash});
  job->rope_positions = prompt_rope_positions(request);
  job->unfinished_choices = request.choices;
  job->request = std::move(request);
  job->sink = std::move(sink);
  const int prompt_tokens = length(job->request.prompt);
  for (int choice = 0; choice < job->request.choices; ++choice) {
    const auto sequence = std::make_shared<Sequence>();
    sequence->job = job;
    sequence->choice = choice;
    sequence->arrival = ++ticks_;
    sequence->end = prompt_tokens + std::min(job->request.max_tokens, context_ - prompt_tokens);
    sequence->next_score = job->request.score_prompt && choice == 0 ? 0 : prompt_tokens - 1;
    sequence->hidden_due = job->request.keep_hidden && choice == 0;
    if (const std::optional<int> from = job->request.routed_experts_from) {
      sequence->routed = RoutedExperts{.next_row = choice == 0 ? *from : prompt_tokens - 1};
    }
    unfinished_.emplace(id, sequence);
    enqueue(sequence);
  }
  waiting_requests_.add(job->request.tenant, 1);
  if (device_failure_) fail_all(*device_failure_);
}

std::vector<SequencePtr> Scheduler::all_sequences() const {
  std::vector<SequencePtr> all;
  all.reserve(unfinished_.size());
  for (const auto& [id, sequence] : unfinished_) all.push_back(sequence);
  return all;
}

void Scheduler::cancel(RequestId id, std::optional<int> choice) {
  end_request(id, choice, {.finish = FinishReason::kCancelled});
}

void Scheduler::end_request(RequestId id, std::optional<int> choice, const Event& ending) {
  for (auto [next, end] = unfinished_.equal_range(id); next != end;) {
    const SequencePtr sequence = (next++)->second;  // finish() erases the entry
    if (choice.value_or(sequence->choice) == sequence->choice) finish(sequence, ending);
  }
}

void Scheduler::cancel_all(FinishReason reason) {
  for (const SequencePtr& sequence : all_sequences()) finish(sequence, {.finish = reason});
}

void Scheduler::collect_all() {
  while (!in_flight_.empty()) recovering([&] { collect_step(); });
}

void Scheduler::preempt_youngest() {
  settle();
  collected_.reset();
  if (!running_.empty()) preempt(running_.back());
}

void Scheduler::change_weights(const std::function<void()>& change) {
  collect_all();
  collected_.reset();
  while (!running_.empty()) preempt(running_.back());
  adapter_slots_.forget();
  if (disk_) disk_->forget_unsaved();
  pictures_.forget();
  ++weights_version_;
  for (const auto& [id, sequence] : unfinished_) {
    if (auto& scope = sequence->job->scope) scope->weights_version = weights_version_;
  }
  change();
}

void Scheduler::set_weights(const WeightsVersion& weights) {
  weights_ = &weights;
  for (const auto& [id, sequence] : unfinished_) {
    const bool has_replied = length(sequence->tokens) > sequence->prompt_tokens();
    if (sequence->request().score_prompt && sequence->choice == 0 && !has_replied) {
      sequence->next_score = sequence->job->reported_scores = 0;
    }
  }
}

void Scheduler::advance() {
  recovering([&] {
    take_masks(0);
    if (has_unsaved() && !outputs_due()) disk_->save_some(*cache_);
    const bool completes = outputs_due();
    if (completes) launch_outputs();
    const bool launched = completes || ((in_flight_.empty() || may_overlap()) && launch_step());
    // A lone step stays in flight, so that the next call can launch its outputs, or another step behind it.
    if (outputs_due() || (launched && in_flight_.size() == 1 && options_.overlap_steps)) return;
    if (!in_flight_.empty()) {
      collect_step();
    } else if (events_.empty() && awaits_only_masks() && !is_restoring() && !pictures_.has_work(running_)) {
      take_masks(std::numeric_limits<double>::infinity());
    }
  });
}

void Scheduler::recovering(const std::function<void()>& work) {
  try {
    work();
  } catch (const std::exception& failure) {
    recover(failure.what());
  } catch (...) {
    recover("a step failed with an unknown exception");
  }
}

void Scheduler::run_until(const std::function<bool()>& done) {
  while (!idle() && !done()) {
    advance();
    deliver_events();
  }
}

void Scheduler::settle() {
  while (!in_flight_.empty()) collect_step();
  deliver_events();
}

std::multimap<RequestId, SequencePtr>::iterator Scheduler::find_unfinished(const SequencePtr& sequence) {
  const auto [first, last] = unfinished_.equal_range(sequence->job->id);
  return std::find_if(first, last, [&](const auto& entry) { return entry.second == sequence; });
}

void Scheduler::give_up_place(Sequence& sequence) {
  free_places_.push_back(sequence.sampling->place());
  sequence.sampling.reset();
  sequence.restoration.reset();
  sequence.held = false;
  if (sequence.adapter_slot > 0) adapter_slots_.release(std::exchange(sequence.adapter_slot, 0), ticks_);
}

void Scheduler::stop_running(Sequence& sequence) {
  if (const auto queue = waiting_.find(sequence.tenant()); queue != waiting_.end()) queue->second.since = ++ticks_;
  record_routed_experts(sequence);
  cache_->release(sequence.memory, sequence.key());
  give_up_place(sequence);
  sequence.drafts.clear();
  sequence.embeddings.clear();
  sequence.checkpoint_due = false;
  if (sequence.job->prompt_reader == &sequence) sequence.job->prompt_reader = nullptr;
}

void Scheduler::finish(const SequencePtr& sequence, Event event) {
  sequence->finished = true;
  if (sequence->masking) sequence->masking->job->abandon();
  if (std::erase(running_, sequence) > 0) {
    if (disk_ && !sequence->memory.shared.empty() && event.finish != FinishReason::kError) {
      disk_->note_finished(fingerprint(), *sequence->job->scope, sequence->key());
    }
    stop_running(*sequence);
  } else {
    dequeue(sequence);
  }
  AcceptedRequest& job = *sequence->job;
  unfinished_.erase(find_unfinished(sequence));
  if (--job.unfinished_choices == 0) {
    ++statistics_.finished_requests;
    if (!job.started) waiting_requests_.add(job.request.tenant, -1);
  }
  event.choice = sequence->choice;
  event.cached_tokens = job.cached_tokens;
  events_.emplace_back(sequence->job, std::move(event));
}

void Scheduler::recover(const std::string& message) {
  const bool nothing_ran = running_.empty();
  abandon_steps(message);
  if (!device_works(executor_)) device_failure_ = "the device is lost: " + message;
  // Sequences that only waited go on, unless nothing else could have failed and they would fail again for ever.
  if (device_failure_ || nothing_ran) fail_all(device_failure_.value_or(message));
}

// Ends the running sequences. What a failed step left in the cache is unknown, so none of it is kept.
void Scheduler::abandon_steps(const std::string& message) {
  int launches = 0;
  for (const StepRecord& record : std::exchange(in_flight_, {})) {
    launches += (record.layers_outstanding ? 1 : 0) + (record.outputs_outstanding ? 1 : 0);
  }
  for (; launches > 0; --launches) {
    try {
      executor_.collect();
    } catch (...) {
      continue;  // The first failure is the one to report.
    }
  }
  // Each of these holds sequences, and through them sinks whose owners wait to be let go.
  collected_.reset();
  shares_.reset();
  builder_.clear();
  pictures_.forget();
  for (const SequencePtr& sequence : std::exchange(running_, {})) {
    sequence->job->prompt_reader = nullptr;
    give_up_place(*sequence);
    finish(sequence, {.finish = FinishReason::kError, .error = message});
  }
  std::erase_if(masks_due_, [](const SequencePtr& sequence) { return sequence->finished; });
  cache_ = std::make_unique<PrefixCache>(executor_);
}

void Scheduler::fail_all(const std::string& message) {
  for (const SequencePtr& sequence : all_sequences()) {
    finish(sequence, {.finish = FinishReason::kError, .error = message});
  }
}

void Scheduler::deliver_events() {
  for (auto& [job, event] : std::exchange(events_, {})) job->sink(std::move(event));
}

EngineStatistics Scheduler::statistics() const {
  EngineStatistics statistics = statistics_;
  statistics.waiting_requests = static_cast<int>(waiting_requests_.total());
  statistics.running_sequences = length(running_);
  statistics.adapter_loads = adapter_slots_.loads();
  statistics.encoded_pictures = pictures_.encoded();
  cache_->report(statistics);
  if (disk_) statistics.disk_cache_bytes = disk_->bytes();
  return statistics;
}

void Scheduler::check_memory() const {
  std::vector<const Holding*> holdings;
  holdings.reserve(running_.size());
  for (const SequencePtr& sequence : running_) holdings.push_back(&sequence->memory);
  cache_->check(holdings);
  std::vector<int> places = free_places_;
  for (const SequencePtr& sequence : running_) places.push_back(sequence->sampling->place());
  std::ranges::sort(places);
  if (length(places) != places_ || std::ranges::adjacent_find(places) != places.end()) {
    fail("a place is lost or has two owners");
  }
  const auto has_adapter = [](const SequencePtr& sequence) { return sequence->request().adapter != nullptr; };
  if (adapter_slots_.holders() != std::ranges::count_if(running_, has_adapter)) fail("an adapter's slot is lost");
}

}  // namespace lockstep
