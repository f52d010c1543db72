// What goes into each step: running streams first, then prompts, with admission and preemption by memory.
#include <algorithm>

#include "engine/checkpoint_plan.h"
#include "engine/scheduler.h"

namespace lockstep {
namespace {

// A step that keeps logits returns them for all its outputs.
constexpr int kMostKeptLogits = 1 << 26;

template <class Queue>
void insert_by_arrival(Queue& queue, const SequencePtr& sequence) {
  queue.insert(std::upper_bound(queue.begin(), queue.end(), sequence, arrived_earlier), sequence);
}

int shared_tokens(const Sequence& a, const Sequence& b) {
  return a.job->salt && a.job->salt == b.job->salt ? common_prefix(a.tokens, b.tokens) : 0;
}

// Whether `reader` is about to save a recurrent state from which `follower` could resume well beyond `cached`.
bool is_worth_waiting_for(const Sequence& reader, const Sequence& follower, int cached) {
  if (!reader.prefilling()) return false;
  const int shared = std::min(shared_tokens(reader, follower), length(follower.tokens) - 1);
  const auto serves = [&](int at) {
    return at > reader.memory.computed && at >= cached + kTokensWorthAStep && at <= shared;
  };
  return std::any_of(reader.pauses.begin(), reader.pauses.end(), serves) || serves(reader.prompt_tokens() - 1);
}

}  // namespace

bool Scheduler::may_overlap() {
  const auto needs_its_token = [](const SequencePtr& sequence) {
    return sequence->draws_in_flight > 0 && sequence->decoding() &&
           (sequence->verifying || sequence->sampling->depends_on_reply());
  };
  return options_.overlap_steps && std::none_of(running_.begin(), running_.end(), needs_its_token) &&
         !speculator_.wants_results(running_);
}

bool Scheduler::launch_step() {
  if (collected_) {
    const bool prompts_wait = !waiting_.empty() || collected_->prefill_rows > 0;
    speculator_.propose(*collected_, running_, *cache_, (step_rows_ - length(running_)) / (prompts_wait ? 2 : 1));
    collected_.reset();
  }
  for (const SequencePtr& sequence : running_) share_progress(*sequence);
  if (!reserve_decode_pages()) return false;

  builder_.clear();
  for (const SequencePtr& sequence : running_) {
    if (sequence->decoding()) builder_.add_decode(sequence);
  }
  // Beside running streams a prompt takes smaller chunks, which bounds the time between their tokens.
  int prefill_rows = step_rows_ - builder_.rows();
  if (builder_.rows() > 0) prefill_rows = std::min(prefill_rows, std::max(step_rows_ / 2, kPageTokens));
  admit_waiting(prefill_rows);
  add_prefills(prefill_rows);
  if (builder_.rows() == 0) return false;

  StepRecord& record = builder_.record();
  ++statistics_.steps;
  statistics_.overlapped_steps += length(in_flight_);
  statistics_.mixed_steps += record.decoding > 0 && record.prefill_rows > 0 ? 1 : 0;
  statistics_.computed_tokens += builder_.rows();
  statistics_.most_sequences_in_step = std::max(statistics_.most_sequences_in_step, length(record.entries));
  statistics_.most_rows_in_step = std::max(statistics_.most_rows_in_step, builder_.rows());
  for (const StepEntry& entry : record.entries) {
    statistics_.longest_draft = std::max(statistics_.longest_draft, length(entry.drafts));
  }
  record.launched_at = clock_();
  executor_.launch(builder_.step());
  in_flight_.push_back(std::move(record));
  return true;
}

void Scheduler::share_progress(Sequence& sequence) {
  Holding& memory = sequence.memory;
  cache_->share_full_pages(memory, sequence.tokens);
  const bool others_may_start = sequence.job->prompt_reader == &sequence && memory.computed >= sequence.prompt_tokens();
  if (others_may_start) sequence.job->prompt_reader = nullptr;
  // A checkpoint is of no use without the page that it lies in.
  if (others_may_start || sequence.checkpoint_due) cache_->share_open_page(memory, sequence.tokens);
  if (sequence.checkpoint_due || memory.computed - sequence.last_checkpoint >= options_.checkpoint_interval) {
    cache_->share_state(memory, sequence.tokens);
    sequence.last_checkpoint = memory.computed;
    sequence.checkpoint_due = false;
  }
}

// False if a sequence must be preempted but a step is in flight. The oldest sequence always fits by itself.
bool Scheduler::reserve_decode_pages() {
  for (size_t index = 0; index < running_.size();) {
    Sequence& sequence = *running_[index];
    if (!sequence.decoding() || cache_->grow(sequence.memory, sequence.memory.computed + 1)) {
      ++index;
    } else if (in_flight_.empty()) {
      preempt_last();
    } else {
      return false;
    }
  }
  return true;
}

void Scheduler::preempt_last() {
  const SequencePtr sequence = running_.back();
  running_.pop_back();
  stop_running(*sequence);
  insert_by_arrival(waiting_, sequence);
  ++statistics_.preemptions;
}

// A prompt is admitted only once a step has rows for it, so it finds in the cache all that was computed before it.
void Scheduler::admit_waiting(int prefill_rows) {
  int64_t backlog = 0;
  for (const SequencePtr& sequence : running_) backlog += sequence->prefilling() ? sequence->unread() : 0;
  int overtaking_rows = prefill_rows / 2;
  for (auto next = waiting_.begin(); next != waiting_.end() && length(running_) < max_running_;) {
    const SequencePtr sequence = *next;
    const AcceptedRequest& job = *sequence->job;
    if (job.prompt_reader != nullptr) {
      ++next;
      continue;
    }
    const int tokens = length(sequence->tokens);
    const bool scoring = sequence->next_score < sequence->prompt_tokens() - 1;
    const PrefixCache::Hit hit =
        job.salt ? cache_->find(*job.salt, sequence->tokens, scoring ? sequence->next_score : tokens - 1)
                 : PrefixCache::Hit{};
    const int unread = tokens - hit.tokens;
    if (backlog >= prefill_rows && (overtaking_rows -= unread) < 0) return;
    const auto is_ahead = [&](const SequencePtr& other) { return is_worth_waiting_for(*other, *sequence, hit.tokens); };
    if (executor_.facts().has_slots && !scoring && std::any_of(running_.begin(), running_.end(), is_ahead)) return;
    // A spare page for each running sequence keeps a newcomer from being preempted at once.
    if (!cache_->fits(hit, tokens, length(running_))) return;
    next = waiting_.erase(next);
    start(sequence, hit);
    backlog += unread;
  }
}

void Scheduler::start(const SequencePtr& sequence, const PrefixCache::Hit& hit) {
  AcceptedRequest& job = *sequence->job;
  const int prompt_tokens = sequence->prompt_tokens();
  sequence->memory = cache_->admit(job.salt, hit, length(sequence->tokens));
  insert_by_arrival(running_, sequence);
  if (!sequence->sampling) sequence->sampling.emplace(job.request, sequence->choice, executor_.facts().vocabulary);
  sequence->last_checkpoint = sequence->head_rows = hit.tokens;
  sequence->pauses.clear();
  if (options_.prefix_cache && executor_.facts().has_slots && !job.request.score_prompt) {
    sequence->pauses = plan_checkpoints({.tokens = prompt_tokens,
                                         .resumed = hit.tokens,
                                         .matched = hit.pages.tokens,
                                         .queued = waiting_.empty() ? 0 : shared_tokens(*sequence, *waiting_.front()),
                                         .hints = job.request.checkpoint_hints});
  }
  if (job.unfinished_choices > 1 && hit.tokens < prompt_tokens - 1) job.prompt_reader = sequence.get();
  if (job.started) return;
  job.started = true;
  job.cached_tokens = hit.tokens;
  --statistics_.waiting_requests;
  statistics_.prompt_tokens += prompt_tokens;
  statistics_.cached_prompt_tokens += hit.tokens;
}

// Prompts go in order of arrival, except that those which end within half the rows overtake a long one.
void Scheduler::add_prefills(int rows) {
  std::vector<SequencePtr> longer;
  int overtaking_rows = rows / 2;
  for (const SequencePtr& sequence : running_) {
    // A resumed sequence may have a single token left, which then counts as its prompt.
    if (sequence->draws_in_flight > 0 || sequence->unread() == 0) continue;
    if (sequence->unread() > overtaking_rows) {
      longer.push_back(sequence);
      continue;
    }
    const int added = add_chunk(sequence, rows);
    overtaking_rows -= added;
    rows -= added;
  }
  for (const SequencePtr& sequence : longer) {
    if (rows > 0) rows -= add_chunk(sequence, rows);
  }
}

int Scheduler::add_chunk(const SequencePtr& sequence, int most_rows) {
  const int from = sequence->memory.computed;
  int rows = std::min(most_rows, sequence->unread());
  if (sequence->request().score_prompt && sequence->request().keep_logits_every > 0) {
    rows = std::min(rows, std::max(1, kMostKeptLogits / executor_.facts().vocabulary));
  }
  const auto pause = std::upper_bound(sequence->pauses.begin(), sequence->pauses.end(), from);
  const bool pauses = pause != sequence->pauses.end() && *pause <= from + rows;
  if (pauses) rows = *pause - from;

  // Tentative rows let one checkpoint serve the prompt's last few lengths: that of the same prompt sent again, and
  // that of the next turn, whose template drops the opening of the reply.
  const int to_prompt_end = sequence->prompt_tokens() - (from + rows);
  const bool near_prompt_end =
      to_prompt_end >= 0 && to_prompt_end <= kMaxTentative && from + rows > sequence->last_checkpoint + 1;
  sequence->checkpoint_due = executor_.facts().has_slots && sequence->job->salt && (pauses || near_prompt_end);
  builder_.add_prefill(sequence, rows, sequence->checkpoint_due ? std::min(kMaxTentative, rows - 1) : 0);
  return rows;
}

}  // namespace lockstep
