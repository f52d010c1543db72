// Routed experts: from a step's result to events, and through the prefix cache's records for the rows that a later
// request skips. Steps, sequences and records hold those of the MoE layers alone; events have all layers.
#include <algorithm>
#include <utility>

#include "engine/scheduler.h"

namespace lockstep {
namespace {

using ExpertRows = std::span<const uint16_t>;

std::vector<uint16_t> with_dense_layers(ExpertRows rows, const RoutingShape& shape) {
  std::vector<uint16_t> all(rows.size() / shape.computed_width() * shape.width());
  for (auto row = all.begin(); !rows.empty(); row += shape.width()) {
    for (const int layer : shape.expert_layers) {
      std::ranges::copy(rows.first(shape.active), row + int64_t{layer} * shape.active);
      rows = rows.subspan(shape.active);
    }
  }
  return all;
}

ExpertRows rows_of(ExpertRows rows, int64_t first, int64_t count, const RoutingShape& shape) {
  return rows.subspan(first * shape.computed_width(), count * shape.computed_width());
}

}  // namespace

std::optional<RecordKind> Scheduler::expert_records(const Sequence& sequence) const {
  if (!options_.prefix_cache || !sequence.routed || sequence.rechecked) return {};
  return RecordKind{*sequence.job->scope, RecordedOutput::kExperts, 2 * routing().computed_width()};
}

int Scheduler::first_row_to_route(const Sequence& sequence) const {
  const int last_row = length(sequence.text()) - 1;
  if (!sequence.routed || sequence.routed->next_row == sequence.prompt_tokens() - 1) return last_row;
  const std::optional<RecordKind> kind = expert_records(sequence);
  return std::clamp(kind ? cache_->records().known(*kind, sequence.key()) : 0, sequence.routed->next_row, last_row);
}

void Scheduler::report_prompt_experts(Sequence& sequence, int first_row, ExpertRows rows) {
  int& next = sequence.routed->next_row;
  const int end = std::min(first_row + length(rows) / routing().computed_width(), sequence.prompt_tokens() - 1);
  if (end <= next) return;
  Event event{.cached_tokens = sequence.job->cached_tokens};
  event.prompt_routed_experts = with_dense_layers(rows_of(rows, next - first_row, end - next, routing()), routing());
  events_.emplace_back(sequence.job, std::move(event));
  next = end;
}

void Scheduler::report_recorded_experts(Sequence& sequence) {
  if (!sequence.routed) return;
  const int from = sequence.routed->next_row;
  const int end = std::min(sequence.memory.computed, sequence.prompt_tokens() - 1);
  if (end <= from) return;
  const std::vector<std::byte> records =
      cache_->records().read(expert_records(sequence).value(), sequence.key(), from, end);
  std::vector<uint16_t> rows(records.size() / 2);
  std::ranges::copy(records, std::as_writable_bytes(std::span(rows)).begin());
  report_prompt_experts(sequence, from, rows);
}

// A sequence that has ended still leaves the row of its last token, if the step behind computed it: the cache has it.
void Scheduler::take_routed_experts(const StepEntry& entry, const StepResult& result) {
  Sequence& sequence = *entry.sequence;
  const int known_rows = entry.rows - length(entry.drafts);
  if (!sequence.routed || entry.rows == 0 || entry.position + known_rows > length(sequence.tokens)) return;
  RoutedExperts& routed = *sequence.routed;
  const ExpertRows rows = rows_of(result.routed_experts, entry.first_row, entry.rows, routing());
  const ExpertRows known = rows_of(rows, 0, known_rows, routing());
  if (routed.unrecorded.empty()) routed.unrecorded_from = entry.position;
  routed.unrecorded.insert(routed.unrecorded.end(), known.begin(), known.end());
  // A write looks at the whole sequence, so a reply's rows wait until it stops running.
  if (sequence.finished || entry.position < sequence.prompt_tokens()) record_routed_experts(sequence);
  if (sequence.finished) return;
  report_prompt_experts(sequence, entry.position, known);
  routed.drawing.assign(rows.begin() + (std::ssize(known) - routing().computed_width()), rows.end());
}

std::vector<uint16_t> Scheduler::experts_of_draw(Sequence& sequence, int accepted_drafts) const {
  if (!sequence.routed) return {};
  RoutedExperts& routed = *sequence.routed;
  const ExpertRows row = rows_of(routed.drawing, accepted_drafts, 1, routing());
  if (accepted_drafts > 0) routed.unrecorded.insert(routed.unrecorded.end(), row.begin(), row.end());
  return with_dense_layers(row, routing());
}

void Scheduler::record_routed_experts(Sequence& sequence) {
  if (!sequence.routed || sequence.routed->unrecorded.empty()) return;
  const std::vector<uint16_t> rows = std::exchange(sequence.routed->unrecorded, {});
  if (const std::optional<RecordKind> kind = expert_records(sequence)) {
    cache_->records().write(*kind, sequence.key(), sequence.routed->unrecorded_from, std::as_bytes(std::span(rows)));
  }
}

}  // namespace lockstep
