// What a collected step means for its sequences: scores, tokens, accepted drafts and endings.
#include <algorithm>
#include <cmath>
#include <utility>

#include "engine/scheduler.h"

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

}  // namespace

// Put off until the next launch needs the room, so that the host plans that step while these layers run.
void Scheduler::collect_layers() {
  if (in_flight_.empty() || !std::exchange(in_flight_.front().two_launches, false)) return;
  executor_.collect();
}

void Scheduler::collect_step() {
  collect_layers();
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

}  // namespace lockstep
