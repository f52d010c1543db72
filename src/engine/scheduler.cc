// The life of a request: arrival, results and ending. scheduler_admission.cc decides which sequences run, and
// scheduler_planning.cc what goes into each step.
#include "engine/scheduler.h"

#include <algorithm>
#include <cmath>

#include "engine/device_check.h"

namespace lockstep {
namespace {

OutputToken read_output(const StepResult& result, int output, const Request& request, int position, int vocabulary) {
  const Sample& sample = result.samples[output];
  OutputToken token{.id = sample.drawn.token, .logprob = sample.drawn.logprob};
  token.top.assign(sample.top.begin(), sample.top.begin() + std::min(request.top_logprobs, vocabulary));
  if (request.keep_logits_every > 0 && position % request.keep_logits_every == 0) {
    const auto first = result.logits.begin() + int64_t{output} * vocabulary;
    token.logits.assign(first, first + vocabulary);
  }
  return token;
}

std::string not_numbers(int position) {
  return fmt::format(
      "the model's logits for the token at position {} are not numbers: its weights are damaged or have overflowed",
      position);
}

// The choices of one request share their prefill through the cache even when it is off for all else.
std::optional<std::string> cache_scope(RequestId id, const Request& request, bool prefix_cache) {
  if (prefix_cache) return request.cache_salt;
  if (request.choices > 1) return std::to_string(id);
  return std::nullopt;
}

}  // namespace

Scheduler::Scheduler(Executor& executor, const EngineOptions& options)
    : Scheduler(executor, options, make_drafters(options.speculation, executor)) {}

Scheduler::Scheduler(Executor& executor, const EngineOptions& options, Drafters drafters, SecondsClock clock)
    : executor_(executor),
      options_(options),
      clock_(std::move(clock)),
      cache_(std::make_unique<PrefixCache>(executor)),
      speculator_(std::move(drafters), options.draft_length, clock_),
      context_(std::min(executor.facts().context, cache_->token_capacity())),
      step_rows_(options.step_rows > 0 ? std::min(options.step_rows, executor.facts().max_step_rows)
                                       : executor.facts().max_step_rows),
      max_running_(std::min(executor.facts().max_sequences, step_rows_)),
      places_(executor.facts().has_slots ? std::min(max_running_, executor.facts().capacity.slots) : max_running_) {
  executor.allow_replay(options.replay_graphs);
}

Scheduler::~Scheduler() { abandon_steps("the engine has stopped"); }

void Scheduler::add(RequestId id, Request request, EventSink sink) {
  const auto job = std::make_shared<AcceptedRequest>();
  job->id = id;
  job->salt = cache_scope(id, request, options_.prefix_cache);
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

void Scheduler::cancel_all() {
  for (const SequencePtr& sequence : all_sequences()) finish(sequence, {.finish = FinishReason::kCancelled});
}

void Scheduler::preempt_youngest() {
  settle();
  collected_.reset();
  if (!running_.empty()) preempt(running_.back());
}

void Scheduler::advance() {
  try {
    const bool launched = (in_flight_.empty() || may_overlap()) && launch_step();
    // A lone step stays in flight, so that the next call can launch another behind it.
    if (launched && in_flight_.size() == 1 && options_.overlap_steps) return;
    if (!in_flight_.empty()) collect_step();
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

void Scheduler::collect_step() {
  StepRecord record = std::move(in_flight_.front());
  in_flight_.pop_front();
  const StepResult result = executor_.collect();
  const double now = clock_();
  speculator_.observe(record, now - std::max(record.launched_at, collected_at_));
  collected_at_ = now;
  for (const StepEntry& entry : record.entries) {
    if (!entry.sequence->finished) apply(entry, result);
  }
  if (in_flight_.empty() && !running_.empty()) collected_ = std::move(record);
}

void Scheduler::apply(const StepEntry& entry, const StepResult& result) {
  const Sequence& sequence = *entry.sequence;
  Event event{.choice = sequence.choice, .cached_tokens = sequence.job->cached_tokens};
  for (int score = 0; score < entry.scores; ++score) {
    const int position = entry.first_scored + score;
    OutputToken token = read_output(result, entry.first_output + score, sequence.request(), position, vocabulary());
    if (std::isnan(token.logprob)) {
      return end_request(sequence.job->id, {}, {.finish = FinishReason::kError, .error = not_numbers(position)});
    }
    event.prompt_scores.push_back(std::move(token));
  }
  if (entry.draws) {
    event.finish = take_draws(entry, result, event);
  } else if (entry.ends_prompt) {
    event.finish = FinishReason::kLength;
  }
  if (event.finish == FinishReason::kError && !event.tokens.empty()) {
    // The tokens in front of the error go by themselves, as they would without drafts: a stop string may end there.
    events_.emplace_back(
        sequence.job,
        Event{.choice = event.choice, .cached_tokens = event.cached_tokens, .tokens = std::exchange(event.tokens, {})});
  }
  if (event.finish != FinishReason::kNone) {
    finish(entry.sequence, std::move(event));
  } else if (!event.prompt_scores.empty() || !event.tokens.empty()) {
    events_.emplace_back(sequence.job, std::move(event));
  }
}

// Each output was drawn as if the drafts before it were the reply, so it counts for as long as they are.
FinishReason Scheduler::take_draws(const StepEntry& entry, const StepResult& result, Event& event) {
  Sequence& sequence = *entry.sequence;
  const int vocabulary = executor_.facts().vocabulary;
  --sequence.draws_in_flight;
  FinishReason reason = FinishReason::kNone;
  int accepted = 0;
  for (;; ++accepted, ++sequence.memory.computed) {
    OutputToken token = read_output(result, entry.first_output + entry.scores + accepted, sequence.request(),
                                    length(sequence.tokens), vocabulary);
    const TokenId id = token.id;
    sequence.tokens.push_back(id);
    const bool drawn = !std::isnan(token.logprob) && id >= 0 && id < vocabulary;
    if (!drawn && !sequence.rechecked) {
      recheck(entry.sequence);
      return FinishReason::kNone;
    }
    sequence.sampling->accept(id);
    event.error = drawn ? sequence.sampling->error() : not_numbers(length(sequence.tokens) - 1);
    if (!event.error.empty()) return FinishReason::kError;
    event.tokens.push_back(std::move(token));
    ++statistics_.generated_tokens;
    if (sequence.sampling->stops_at(id)) {
      reason = FinishReason::kStop;
    } else if (length(sequence.tokens) == sequence.end) {
      reason = FinishReason::kLength;
    }
    if (reason != FinishReason::kNone || accepted == length(entry.drafts) || id != entry.drafts[accepted]) break;
  }
  if (!entry.drafts.empty()) {
    statistics_.drafted_tokens += length(entry.drafts);
    statistics_.accepted_draft_tokens += accepted;
    sequence.drafter->learn(sequence, length(entry.drafts), accepted);
  }
  return reason;
}

// Kernels that work on several tokens at once can spread a NaN to those before it: from a rejected draft, or from the
// end of another prompt into the cache. So a NaN counts only when the sequence meets it again by itself.
void Scheduler::recheck(const SequencePtr& sequence) {
  std::erase(running_, sequence);
  stop_running(*sequence);
  const auto again = std::make_shared<Sequence>(std::move(*sequence));
  sequence->finished = true;  // for the steps in flight
  sequence->job = again->job;
  again->rechecked = true;
  again->tokens.pop_back();
  again->draws_in_flight = 0;
  again->verifying = false;
  find_unfinished(sequence)->second = again;
  enqueue(again);
}

std::multimap<RequestId, SequencePtr>::iterator Scheduler::find_unfinished(const SequencePtr& sequence) {
  const auto [first, last] = unfinished_.equal_range(sequence->job->id);
  return std::find_if(first, last, [&](const auto& entry) { return entry.second == sequence; });
}

void Scheduler::stop_running(Sequence& sequence) {
  if (const auto queue = waiting_.find(sequence.tenant()); queue != waiting_.end()) queue->second.since = ++ticks_;
  cache_->release(sequence.memory, sequence.tokens);
  sequence.drafts.clear();
  sequence.checkpoint_due = false;
  if (sequence.job->prompt_reader == &sequence) sequence.job->prompt_reader = nullptr;
}

void Scheduler::finish(const SequencePtr& sequence, Event event) {
  sequence->finished = true;
  if (std::erase(running_, sequence) > 0) {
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
  for (; !in_flight_.empty(); in_flight_.pop_front()) {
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
  for (const SequencePtr& sequence : std::exchange(running_, {})) {
    sequence->job->prompt_reader = nullptr;
    finish(sequence, {.finish = FinishReason::kError, .error = message});
  }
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
  cache_->report(statistics);
  return statistics;
}

void Scheduler::check_memory() const {
  std::vector<const Holding*> holdings;
  holdings.reserve(running_.size());
  for (const SequencePtr& sequence : running_) holdings.push_back(&sequence->memory);
  cache_->check(holdings);
}

}  // namespace lockstep
