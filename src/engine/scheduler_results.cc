// What a collected step means for its sequences: scores, tokens, accepted drafts and endings.
#include <algorithm>
#include <cmath>
#include <utility>

#include "engine/scheduler.h"

namespace lockstep {
namespace {

OutputToken read_output(const StepResult& result, int output, const Request& request, int position, int vocabulary) {
  const Sample& sample = result.samples[output];
  OutputToken token{.id = sample.drawn.token,
                    .logprob = sample.drawn.logprob,
                    .top = sample.top,
                    .rank = sample.rank,
                    .sampling_mask = sample.sampling_mask};
  if (request.keep_logits_every > 0 && position % request.keep_logits_every == 0) {
    const auto first = result.logits.begin() + int64_t{output} * vocabulary;
    token.logits.assign(first, first + vocabulary);
  }
  return token;
}

std::string not_numbers(const char* what, int position) {
  return fmt::format(
      "the model's {} for the token at position {} are not numbers: its weights are damaged or have overflowed", what,
      position);
}

}  // namespace

// Put off until the next launch needs the room, so that the host plans that step while these layers run.
void Scheduler::collect_layers() {
  if (in_flight_.empty() || !std::exchange(in_flight_.front().layers_outstanding, false)) return;
  in_flight_.front().layers = executor_.collect();
}

void Scheduler::collect_step() {
  if (in_flight_.front().outputs_due) launch_outputs();
  collect_layers();
  StepRecord record = std::move(in_flight_.front());
  in_flight_.pop_front();
  StepResult result = record.outputs_outstanding ? executor_.collect() : StepResult{};
  if (!record.layers.hidden.empty()) result.hidden = std::move(record.layers.hidden);
  if (!record.layers.routed_experts.empty()) result.routed_experts = std::move(record.layers.routed_experts);
  const double now = clock_();
  const double seconds = now - std::max(record.launched_at, collected_at_);
  speculator_.observe(record, seconds);
  if (record.decoding > 0 && record.prefill_rows == 0) decode_seconds_ = {decode_seconds_[1], seconds};
  collected_at_ = now;
  for (const StepEntry& entry : record.entries) {
    take_routed_experts(entry, result);
    if (!entry.sequence->finished) apply(entry, result);
  }
  if (in_flight_.empty() && !running_.empty()) {
    collected_ = std::move(record);
  } else {
    post_masks();
  }
}

void Scheduler::apply(const StepEntry& entry, const StepResult& result) {
  Sequence& sequence = *entry.sequence;
  Event event{.choice = sequence.choice, .cached_tokens = sequence.job->cached_tokens};
  if (std::string error = take_prompt_outputs(entry, result, event); !error.empty()) {
    // The step behind may have read the drawn token, and the cache must be told all that the pages hold.
    if (entry.draws) sequence.tokens.push_back(result.samples[entry.first_output + entry.scores].drawn.token);
    if (!sequence.rechecked) return recheck(entry.sequence, sequence.prompt_tokens());
    return end_request(sequence.job->id, {}, {.finish = FinishReason::kError, .error = std::move(error)});
  }
  record_scores(sequence, event.prompt_scores);
  if (entry.hidden >= 0) sequence.hidden_due = false;
  if (entry.draws) {
    event.finish = take_draws(entry, result, event);
    if (sequence.masking && event.finish != FinishReason::kError) consult_constraint(entry.sequence, event);
    statistics_.generated_tokens += length(event.tokens);
  } else if (entry.ends_prompt) {
    event.finish = FinishReason::kLength;
  }
  report(entry.sequence, std::move(event));
}

void Scheduler::report(const SequencePtr& sequence, Event event) {
  if (event.finish == FinishReason::kError && !event.tokens.empty()) {
    // The tokens in front of the error go by themselves, as they would without drafts: a stop string may end there.
    events_.emplace_back(
        sequence->job,
        Event{.choice = event.choice, .cached_tokens = event.cached_tokens, .tokens = std::exchange(event.tokens, {})});
  }
  if (event.finish != FinishReason::kNone) {
    finish(sequence, std::move(event));
  } else if (!event.prompt_scores.empty() || !event.tokens.empty() || !event.hidden.empty()) {
    events_.emplace_back(sequence->job, std::move(event));
  }
}

// Returns an error, or nothing if they are all numbers.
std::string Scheduler::take_prompt_outputs(const StepEntry& entry, const StepResult& result, Event& event) const {
  const Request& request = entry.sequence->request();
  for (int score = 0; score < entry.scores; ++score) {
    const int position = entry.scored_position(score);
    event.prompt_scores.push_back(read_output(result, entry.first_output + score, request, position, vocabulary()));
    event.prompt_scores.back().weights = weights_;
    if (std::isnan(event.prompt_scores.back().logprob)) return not_numbers("logits", position);
  }
  if (entry.hidden < 0) return {};
  const int width = executor_.facts().hidden;
  event.hidden = executor_.pool(std::span(result.hidden).subspan(int64_t{entry.hidden} * width, width));
  event.hidden_weights = weights_;
  const bool finite = std::ranges::all_of(event.hidden, [](float value) { return std::isfinite(value); });
  return finite ? std::string() : not_numbers("hidden values", length(request.prompt) - 1);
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
    token.weights = weights_;
    const TokenId id = token.id;
    sequence.tokens.push_back(id);
    const bool drawn = !std::isnan(token.logprob) && id >= 0 && id < vocabulary;
    if (!drawn && !sequence.rechecked) {
      recheck(entry.sequence, length(sequence.tokens) - 1);
      return FinishReason::kNone;
    }
    if (!drawn) {
      event.error = not_numbers("logits", length(sequence.tokens) - 1);
    } else if (const char* ban = sequence.sampling->broken_ban(sequence.tokens)) {
      event.error = fmt::format("{} allows only tokens that {} bans",
                                sequence.masking ? "the schema or grammar" : "allowed_token_ids", ban);
      event.is_usage_error = true;
    }
    if (!event.error.empty()) return FinishReason::kError;
    token.routed_experts = experts_of_draw(sequence, accepted);
    event.tokens.push_back(std::move(token));
    if (sequence.sampling->stops_at(id)) {
      reason = FinishReason::kStop;
    } else if (length(sequence.tokens) == sequence.end) {
      reason = FinishReason::kLength;
    }
    if (reason != FinishReason::kNone || accepted == entry.verified_drafts || id != entry.drafts[accepted]) break;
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
void Scheduler::recheck(const SequencePtr& sequence, int sound_tokens) {
  std::erase(running_, sequence);
  stop_running(*sequence);
  // It starts a new constraint too, since its job may be with the runner.
  if (const auto masking = std::exchange(sequence->masking, {})) masking->job->abandon();
  const auto again = std::make_shared<Sequence>(std::move(*sequence));
  sequence->finished = true;  // for the steps in flight
  sequence->job = again->job;
  again->rechecked = true;
  again->tokens.resize(sound_tokens);
  if (again->owes_scores()) again->next_score = again->job->reported_scores;
  again->draws_in_flight = 0;
  again->verifying = false;
  find_unfinished(sequence)->second = again;
  enqueue(again);
}

}  // namespace lockstep
