#include "engine/step_builder.h"

#include <algorithm>
#include <utility>

namespace lockstep {
namespace {

void add_text_positions(std::vector<RopePosition>& positions, int first, int count) {
  for (int position = first; position < first + count; ++position) positions.push_back({position, position, position});
}

// A step lists no positions until a sequence has its own, and then those of all its rows.
void add_rope_positions(Step& step, const std::vector<RopePosition>& own, int position, int rows) {
  std::vector<RopePosition>& listed = step.rope_positions;
  if (own.empty()) {
    if (!listed.empty()) add_text_positions(listed, position, rows);
    return;
  }
  if (listed.empty()) {
    for (const StepSequence& earlier : step.sequences) add_text_positions(listed, earlier.position, earlier.rows);
  }
  const int prompt_tokens = length(own) - 1;
  for (; rows > 0 && position < prompt_tokens; --rows) listed.push_back(own[position++]);
  add_text_positions(listed, own.back()[0] + position - prompt_tokens, rows);
}

}  // namespace

std::vector<RopePosition> prompt_rope_positions(const Request& request) {
  std::vector<RopePosition> positions;
  int next = 0;
  for (const EmbeddedSpan& span : request.spans) {
    if (span.rope_offsets.empty()) continue;
    const int start = next + span.first - length(positions);
    add_text_positions(positions, next, start - next);
    for (const auto& [time, height, width] : span.rope_offsets) {
      positions.push_back({start + time, start + height, start + width});
      next = std::max(next, std::ranges::max(positions.back()) + 1);
    }
  }
  if (!positions.empty()) add_text_positions(positions, next, length(request.prompt) + 1 - length(positions));
  return positions;
}

StepSequence& add_sequence(Step& step, const Sequence& sequence, int position, int rows) {
  const Holding& memory = sequence.memory;
  add_rope_positions(step, sequence.job->rope_positions, position, rows);
  step.sequences.push_back({.first_row = length(step.tokens),
                            .rows = rows,
                            .position = position,
                            .first_page = length(step.pages),
                            .state_slot = memory.slot,
                            .adapter = sequence.adapter_slot});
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
  StepSequence& listed = add_sequence(step_, *sequence, memory.computed, rows);
  if (sequence->routed) step_.routed_experts = routed_experts_;
  listed.tentative = tentative;
  listed.kept = memory.computed - memory.committed;
  memory.committed = memory.computed + rows - tentative;
  return record_.entries.emplace_back(
      StepEntry{.sequence = sequence, .first_row = listed.first_row, .position = listed.position, .rows = rows});
}

void StepBuilder::add_draw(StepEntry& entry) {
  Sequence& sequence = *entry.sequence;
  entry.draws = true;
  const bool follows_draw = sequence.draws_in_flight > 0;
  record_.outputs_due |= sequence.lacks_mask() || (follows_draw && sequence.sampling->depends_on_reply());
  sequence.sampling->add_counts(step_, sequence.tokens,
                                follows_draw ? std::optional(drawn_token(sequence.last_output)) : std::nullopt);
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

void StepBuilder::add_embeddings(const StepEntry& entry) {
  Sequence& sequence = *entry.sequence;
  const int64_t width = int64_t{embedding_parts_} * hidden_;
  for (const EmbeddedSpan& span : sequence.request().spans) {
    const int from = std::max(span.first, entry.position);
    const int end = std::min(span.first + span.rows, entry.position + entry.rows);
    if (from >= end) continue;
    const std::vector<float>& values = span.picture ? *sequence.embeddings.at(span.first) : *span.embeddings;
    if (std::ssize(values) != span.rows * width) fail("a picture has not the {} tokens of its span", span.rows);
    const int first_row = entry.first_row + from - entry.position;
    for (int row = first_row; row < first_row + end - from; ++row) {
      step_.embedded_rows.push_back(row);
      if (span.stand_in) step_.tokens[row] = *span.stand_in;
    }
    step_.embedding_parts = embedding_parts_;
    step_.embeddings.insert(step_.embeddings.end(), values.begin() + (from - span.first) * width,
                            values.begin() + (end - span.first) * width);
    if (span.two_way) step_.two_way.push_back({first_row, end - from});
  }
  std::erase_if(sequence.embeddings, [&](const auto& one) {
    return one.first + std::ssize(*one.second) / width <= entry.position + entry.rows;
  });
}

void StepBuilder::add_prefill(const SequencePtr& sequence, int rows, int tentative) {
  StepEntry& entry = add_entry(sequence, rows, tentative);
  const auto first = sequence->tokens.begin() + entry.position;
  step_.tokens.insert(step_.tokens.end(), first, first + rows);
  add_embeddings(entry);
  sequence->memory.computed += rows;
  record_.prefill_rows += rows;

  entry.first_scored = sequence->next_score + 1;
  entry.scores = std::max(0, std::min(sequence->memory.computed, sequence->prompt_tokens() - 1) - sequence->next_score);
  sequence->next_score += entry.scores;
  if (sequence->unread() > 0) return;
  entry.ends_prompt = true;
  entry.scores += length(sequence->request().candidates);
  if (sequence->hidden_due) {
    entry.hidden = length(step_.hidden_rows);
    step_.hidden_rows.push_back(entry.first_row + rows - 1);
  }
  if (length(sequence->tokens) < sequence->end) add_draw(entry);
}

void StepBuilder::add_held(const SequencePtr& sequence, StepRecord& record) {
  record.entries.push_back({.sequence = sequence, .position = sequence->memory.computed, .draws = true});
  sequence->held = sequence->verifying = false;
  ++sequence->draws_in_flight;
}

void StepBuilder::add_draw_outputs(StepEntry& entry) {
  Sequence& sequence = *entry.sequence;
  const int place = sequence.sampling->place();
  const int known_rows = entry.rows - length(entry.drafts);
  const int row = entry.rows == 0 ? held_row(place) : entry.first_row + known_rows - 1;
  if (sequence.lacks_mask()) {
    // Its drafts are given up, and the next step takes their rows back as it would after a rejection.
    step_.holds.push_back({row, place});
    entry.draws = entry.ends_prompt = false;
    sequence.held = true;
    --sequence.draws_in_flight;
    return;
  }
  const MaskJob* job = sequence.masking ? sequence.masking->job.get() : nullptr;
  entry.verified_drafts = job != nullptr ? job->masked_drafts(entry.drafts) : length(entry.drafts);
  sequence.last_output = length(step_.outputs);
  sequence.sampling->add_outputs(step_, row, entry.position + known_rows, sequence.tokens,
                                 TokenSpan(entry.drafts).first(entry.verified_drafts));
  if (job == nullptr) return;
  sequence.masking->ready = false;
  for (int drafts = 0; drafts <= entry.verified_drafts; ++drafts) {
    const std::span mask = job->mask(drafts);
    if (!mask.empty()) step_.outputs[sequence.last_output + drafts].first_mask_word = length(step_.masks);
    step_.masks.insert(step_.masks.end(), mask.begin(), mask.end());
  }
}

void StepBuilder::add_outputs(StepRecord& record) {
  for (StepEntry& entry : record.entries) {
    Sequence& sequence = *entry.sequence;
    if (sequence.finished) continue;
    const Request& request = sequence.request();
    const auto row_before = [&](int position) { return entry.first_row + position - 1 - entry.position; };
    entry.first_output = length(step_.outputs);
    for (int score = 0; score < entry.scores; ++score) {
      const int position = entry.scored_position(score);
      step_.outputs.push_back(
          {.row = row_before(position),
           .forced = request.candidates.empty() ? sequence.tokens[position] : request.candidates[score],
           .top_logprobs = request.prompt_top(),
           .position = position,
           .keep_rank = request.keep_ranks});
    }
    if (entry.draws) add_draw_outputs(entry);
    step_.keep_logits |= request.keep_logits_every > 0 && length(step_.outputs) > entry.first_output;
  }
}

}  // namespace lockstep
