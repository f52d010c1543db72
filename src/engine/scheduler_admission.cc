// Which sequences run: admission from the tenants' queues, and preemption back to them.
#include <algorithm>
#include <set>
#include <tuple>

#include "engine/scheduler.h"

namespace lockstep {
namespace {

// Room for a short reply, so that its first token does not double the memory of a long prompt.
constexpr int kReplyRoom = 256;

template <class Sequences>
void insert_by_arrival(Sequences& queue, const SequencePtr& sequence) {
  queue.insert(std::upper_bound(queue.begin(), queue.end(), sequence, arrived_earlier), sequence);
}

int shared_tokens(const Sequence& a, const Sequence& b) {
  return a.job->scope && a.job->scope == b.job->scope ? common_prefix(a.key(), b.key()) : 0;
}

// Whether `reader` is about to save a recurrent state from which `follower` could resume well beyond `cached`.
bool is_worth_waiting_for(const Sequence& reader, const Sequence& follower, int cached) {
  // Comparing the prompts takes as long as what they share, so it comes last.
  if (!reader.prefilling() || reader.prompt_tokens() <= cached + kTokensWorthAStep) return false;
  const int shared = std::min(shared_tokens(reader, follower), length(follower.text()) - 1);
  const auto serves = [&](int at) {
    return at > reader.memory.computed && at >= cached + kTokensWorthAStep && at <= shared;
  };
  return std::any_of(reader.pauses.begin(), reader.pauses.end(), serves) || serves(reader.prompt_tokens() - 1);
}

}  // namespace

void Scheduler::enqueue(const SequencePtr& sequence) {
  Queue& queue = waiting_[sequence->tenant()];
  if (queue.sequences.empty()) queue.since = ++ticks_;
  insert_by_arrival(queue.sequences, sequence);
}

void Scheduler::dequeue(const SequencePtr& sequence) {
  const auto queue = waiting_.find(sequence->tenant());
  if (queue == waiting_.end()) return;
  std::deque<SequencePtr>& sequences = queue->second.sequences;
  const auto [first, last] = std::equal_range(sequences.begin(), sequences.end(), sequence, arrived_earlier);
  sequences.erase(first, last);
  if (sequences.empty()) waiting_.erase(queue);
}

// The tenant that runs the fewest sequences goes first. False if one must be preempted but a step is in flight.
bool Scheduler::admit_waiting(int prefill_rows) {
  if (waiting_.empty()) {
    adapter_slots_.reopen();
    return true;
  }
  std::map<int, Applicant> applicants;
  for (const auto& [tenant, queue] : waiting_) applicants[tenant].overtaking_rows = prefill_rows / 2;
  for (const SequencePtr& sequence : running_) {
    const auto found = applicants.find(sequence->tenant());
    if (found == applicants.end()) continue;
    ++found->second.running;
    found->second.backlog += sequence->prefilling() ? sequence->unread() : 0;
  }
  std::set<std::tuple<int, uint64_t, int>> order;
  for (const auto& [tenant, queue] : waiting_) order.emplace(applicants[tenant].running, queue.since, tenant);

  Admission admission = Admission::kRefused;
  while (!order.empty() && admission != Admission::kAfterCollecting) {
    const auto [running, since, tenant] = order.extract(order.begin()).value();
    // A tenant that has just given way, which moved `since`, applies again in the next step.
    if (since != waiting_.at(tenant).since) continue;
    admission = admit_next(tenant, applicants[tenant], prefill_rows);
    if (admission == Admission::kAdmitted && waiting_.contains(tenant)) {
      order.emplace(running + 1, waiting_.at(tenant).since, tenant);
    }
  }
  shares_.reset();
  return admission != Admission::kAfterCollecting;
}

Scheduler::Admission Scheduler::admit_next(int tenant, Applicant& applicant, int prefill_rows) {
  FairShares::Claim claim{tenant, waiting_.at(tenant).since, length(running_) == places_};
  // With one tenant, or one that has its share, the queue is not even looked at.
  const bool alone = applicant.running == length(running_);
  if (claim.lacks_place && (alone || !shares().victim_for(claim))) return Admission::kRefused;
  const std::deque<SequencePtr>& queue = waiting_.at(tenant).sequences;
  const auto waits = [&](const Sequence& next) {
    return next.job->prompt_reader || follows_scored_prompt(next) ||
           room_for_adapter(next) == AdapterSlots::Room::kNone;
  };
  while (applicant.next < length(queue) && waits(*queue[applicant.next])) ++applicant.next;
  if (applicant.next == length(queue)) return Admission::kRefused;

  // A prompt is admitted only once a step has rows for it, so it finds in the cache all that was computed before it.
  const SequencePtr sequence = queue[applicant.next];
  const int tokens = length(sequence->text());
  PrefixCache::Hit hit = find_prefix(*sequence);
  if (applicant.backlog >= prefill_rows && (applicant.overtaking_rows -= tokens - hit.tokens) < 0) {
    return Admission::kRefused;
  }
  if (should_wait_for_prefix(*sequence, hit)) return Admission::kRefused;

  for (;; hit = find_prefix(*sequence)) {
    // A spare page for each running sequence keeps a newcomer from being preempted at once.
    const int pages = PrefixCache::pages_needed(hit, tokens);
    claim.pages = pages + length(running_) > cache_->available_pages() ? pages : 0;
    claim.lacks_place = length(running_) == places_;
    if (claim.pages == 0 && !claim.lacks_place) break;
    const SequencePtr victim = alone ? nullptr : shares().victim_for(claim);
    if (!victim) return Admission::kRefused;
    if (!in_flight_.empty()) return Admission::kAfterCollecting;
    preempt(victim);
  }
  if (!in_flight_.empty() && room_for_adapter(*sequence) == AdapterSlots::Room::kAfterLoading) {
    return Admission::kAfterCollecting;
  }
  ++applicant.running;
  applicant.backlog += tokens - hit.tokens;
  start(sequence, hit);
  return Admission::kAdmitted;
}

AdapterSlots::Room Scheduler::room_for_adapter(const Sequence& sequence) {
  const Adapter* adapter = sequence.request().adapter.get();
  return adapter == nullptr ? AdapterSlots::Room::kLoaded : adapter_slots_.find(*adapter, sequence.arrival, ticks_);
}

PrefixCache::Hit Scheduler::find_prefix(const Sequence& sequence) const {
  if (!sequence.job->scope || sequence.rechecked) return {};
  const int limit = sequence.scoring() ? first_row_to_score(sequence) : length(sequence.text()) - 1;
  return cache_->find(*sequence.job->scope, sequence.key(), std::min(limit, first_row_to_route(sequence)));
}

bool Scheduler::should_wait_for_prefix(const Sequence& sequence, const PrefixCache::Hit& hit) const {
  const auto is_ahead = [&](const SequencePtr& other) { return is_worth_waiting_for(*other, sequence, hit.tokens); };
  return executor_.facts().has_slots && !sequence.scoring() && std::any_of(running_.begin(), running_.end(), is_ahead);
}

const FairShares& Scheduler::shares() {
  if (shares_) return *shares_;
  std::set<int> only_running;
  for (const SequencePtr& sequence : running_) {
    if (!waiting_.contains(sequence->tenant())) only_running.insert(sequence->tenant());
  }
  return shares_.emplace(running_, places_, cache_->total_pages(), length(waiting_) + length(only_running));
}

void Scheduler::start(const SequencePtr& sequence, const PrefixCache::Hit& hit) {
  AcceptedRequest& job = *sequence->job;
  const int prompt_tokens = sequence->prompt_tokens();
  sequence->admitted_at = ++ticks_;
  const uint64_t waiting_since = std::exchange(waiting_.at(sequence->tenant()).since, ticks_);
  // It runs before the cache is asked, so that a copy that throws ends it.
  dequeue(sequence);
  insert_by_arrival(running_, sequence);
  shares_.reset();
  sequence->sampling.emplace(job.request, sequence->choice, free_places_.back(), vocabulary());
  free_places_.pop_back();
  if (job.request.adapter) sequence->adapter_slot = adapter_slots_.hold(*job.request.adapter, ticks_);
  if (sequence->tokens.empty()) {
    sequence->tokens.reserve(std::min(sequence->end, prompt_tokens + kReplyRoom));
    sequence->tokens.assign(job.request.prompt.begin(), job.request.prompt.end());
  }
  sequence->memory = cache_->admit(sequence->rechecked ? std::nullopt : job.scope, hit, length(sequence->tokens));
  begin_turn(*sequence, waiting_since);
  begin_masking(sequence);
  sequence->last_checkpoint = sequence->head_rows = hit.tokens;
  sequence->pauses.clear();
  if (options_.prefix_cache && executor_.facts().has_slots) {
    const auto queue = waiting_.find(sequence->tenant());
    const int queued = queue == waiting_.end() ? 0 : shared_tokens(*sequence, *queue->second.sequences.front());
    sequence->pauses = plan_checkpoints({.tokens = prompt_tokens,
                                         .resumed = hit.tokens,
                                         .matched = hit.pages.tokens,
                                         .queued = queued,
                                         .hints = job.request.checkpoint_hints,
                                         .scored = job.request.score_prompt});
  }
  if (job.unfinished_choices > 1 && hit.tokens < prompt_tokens - 1) job.prompt_reader = sequence.get();
  if (!std::exchange(job.started, true)) {
    job.cached_tokens = hit.tokens;
    waiting_requests_.add(job.request.tenant, -1);
    statistics_.prompt_tokens += prompt_tokens;
    statistics_.cached_prompt_tokens += hit.tokens;
  }
  report_recorded_scores(*sequence);
  report_recorded_experts(*sequence);
  begin_restoring(*sequence);
}

void Scheduler::preempt(SequencePtr sequence) {
  std::erase(running_, sequence);
  shares_.reset();
  sequence->furthest = std::max(sequence->furthest, sequence->memory.computed);
  enqueue(sequence);
  stop_running(*sequence);
  ++statistics_.preemptions;
}

}  // namespace lockstep
