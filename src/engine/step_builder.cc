#include "engine/step_builder.h"

#include <algorithm>
#include <utility>

namespace lockstep {

StepSequence& add_sequence(Step& step, const Holding& memory, int position, int rows) {
  step.sequences.push_back({.first_row = length(step.tokens),
                            .rows = rows,
                            .position = position,
                            .first_page = length(step.pages),
                            .state_slot = memory.slot});
  step.pages.insert(step.pages.end(), memory.pages.begin(),
                    memory.pages.begin() + ceil_div(position + rows, kPageTokens));
  return step.sequences.back();
}

void StepBuilder::clear() {
  drop_rows();
  record_ = {};
}

void StepBuilder::drop_rows() {
  step_ = {.pages = std::move(step_.pages), .edits = std::move(step_.edits), .masks = std::move(step_.masks)};
  step_.pages.clear();
  step_.edits.clear();
  step_.masks.clear();
}

StepEntry& StepBuilder::add_entry(const SequencePtr& sequence, int rows, int tentative) {
  Holding& memory = sequence->memory;
  StepSequence& listed = add_sequence(step_, memory, memory.computed, rows);
  listed.tentative = tentative;
  listed.kept = memory.computed - memory.committed;
  memory.committed = memory.computed + rows - tentative;
  return record_.entries.emplace_back(
      StepEntry{.sequence = sequence, .first_row = listed.first_row, .position = listed.position, .rows = rows});
}

void StepBuilder::add_draw(StepEntry& entry) {
  Sequence& sequence = *entry.sequence;
  entry.draws = true;
  record_.awaits_tokens |= sequence.draws_in_flight > 0 && sequence.sampling->depends_on_reply();
  sequence.verifying = !entry.drafts.empty();
  ++sequence.draws_in_flight;
}

void StepBuilder::add_decode(const SequencePtr& sequence) {
  const int drafts = length(sequence->drafts);
  StepEntry& entry = add_entry(sequence, 1 + drafts, drafts);
  entry.drafts = std::exchange(sequence->drafts, {});
  step_.tokens.push_back(sequence->draws_in_flight > 0 ? drawn_token(sequence->last_output) : sequence->tokens.back());
  step_.tokens.insert(step_.tokens.end(), entry.drafts.begin(), entry.drafts.end());
  ++sequence->memory.computed;
  add_draw(entry);
  ++record_.decoding;
  record_.drafts += drafts;
}

void StepBuilder::add_prefill(const SequencePtr& sequence, int rows, int tentative) {
  StepEntry& entry = add_entry(sequence, rows, tentative);
  const auto first = sequence->tokens.begin() + entry.position;
  step_.tokens.insert(step_.tokens.end(), first, first + rows);
  sequence->memory.computed += rows;
  record_.prefill_rows += rows;

  entry.first_scored = sequence->next_score + 1;
  entry.scores = std::max(0, std::min(sequence->memory.computed, sequence->prompt_tokens() - 1) - sequence->next_score);
  sequence->next_score += entry.scores;
  if (sequence->unread() > 0) return;
  entry.ends_prompt = true;
  if (length(sequence->tokens) < sequence->end) add_draw(entry);
}

void StepBuilder::add_outputs(StepRecord& record) {
  for (StepEntry& entry : record.entries) {
    Sequence& sequence = *entry.sequence;
    if (sequence.finished) continue;
    const Request& request = sequence.request();
    const auto row_before = [&](int position) { return entry.first_row + position - 1 - entry.position; };
    entry.first_output = length(step_.outputs);
    for (int position = entry.first_scored; position < entry.first_scored + entry.scores; ++position) {
      step_.outputs.push_back({.row = row_before(position),
                               .forced = sequence.tokens[position],
                               .top_logprobs = request.top_logprobs,
                               .position = position});
    }
    if (entry.draws) {
      const int position = entry.position + entry.rows - length(entry.drafts);
      sequence.last_output = length(step_.outputs);
      sequence.sampling->add_outputs(step_, row_before(position), position, entry.drafts);
    }
    step_.keep_logits |= request.keep_logits_every > 0 && length(step_.outputs) > entry.first_output;
  }
}

}  // namespace lockstep
