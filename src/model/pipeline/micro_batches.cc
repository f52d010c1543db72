#include "model/pipeline/micro_batches.h"

#include <algorithm>

namespace lockstep {
namespace {

// A decoding sequence reads its whole cache, which costs as much as many rows of a prompt.
constexpr int kRowsForASequence = 16;

int size_of(const auto& items) { return static_cast<int>(items.size()); }

// The rows of an image may attend to one another in both directions, so they stay in one step.
bool has_embedded_rows(const Step& step, const StepSequence& sequence) {
  const auto next = std::ranges::lower_bound(step.embedded_rows, sequence.first_row);
  return next != step.embedded_rows.end() && *next < sequence.first_row + sequence.rows;
}

// The first row of each micro-batch, and then the number of rows.
std::vector<int> choose_cuts(const Step& step, int count, int least_piece) {
  const int rows = size_of(step.tokens);
  std::vector<int> cuts = {0};
  const auto next_target = [&] { return cuts.back() + ceil_div(rows - cuts.back(), count + 1 - size_of(cuts)); };
  for (const StepSequence& sequence : step.sequences) {
    const int end = sequence.first_row + sequence.rows;
    while (size_of(cuts) < count && end >= next_target()) {
      const int start = std::max(sequence.first_row, cuts.back());
      const int target = next_target();
      int cut = cuts.back() + round_up(target - cuts.back(), least_piece);
      if (cut - start < least_piece || end - cut < least_piece || has_embedded_rows(step, sequence)) {
        cut = start > cuts.back() && target - start < end - target ? start : end;
      }
      if (cut >= rows) break;
      cuts.push_back(cut);
    }
  }
  cuts.push_back(rows);
  return cuts;
}

template <class Item>
std::vector<Item> slice(const std::vector<Item>& items, int64_t first, int64_t end) {
  return {items.begin() + std::min(first, std::ssize(items)), items.begin() + std::min(end, std::ssize(items))};
}

std::vector<StepSequence> sequences_within(const std::vector<StepSequence>& sequences, int first, int end) {
  std::vector<StepSequence> pieces;
  for (StepSequence piece : sequences) {
    const int skipped = std::max(0, first - piece.first_row);
    const int dropped = std::max(0, piece.first_row + piece.rows - end);
    if (skipped + dropped >= piece.rows) continue;
    piece.first_row += skipped - first;
    piece.rows -= skipped + dropped;
    piece.position += skipped;
    if (skipped > 0) piece.kept = 0;
    if (dropped > 0) piece.tentative = 0;
    pieces.push_back(piece);
  }
  return pieces;
}

MicroBatch micro_batch(const Step& whole, int first, int end) {
  // Every member is named, so that a new one cannot be forgotten here.
  const auto& [tokens, sequences, pages, outputs, edits, masks, source_rows, keep_logits, rope_positions, embedded_rows,
               embeddings, hidden_rows, count_updates, counted_tokens, holds, routed_experts, embedding_parts,
               two_way] = whole;
  if (first == 0 && end == size_of(tokens)) {
    MicroBatch all{.step = whole};
    for (int index = 0; index < size_of(outputs); ++index) all.outputs.push_back(index);
    for (int index = 0; index < size_of(hidden_rows); ++index) all.hidden_rows.push_back(index);
    return all;
  }
  MicroBatch batch{.step = {.tokens = slice(tokens, first, end),
                            .sequences = sequences_within(sequences, first, end),
                            .pages = pages,
                            .keep_logits = keep_logits,
                            .rope_positions = slice(rope_positions, first, end),
                            .routed_experts = routed_experts,
                            .embedding_parts = embedding_parts},
                   .first_row = first};
  Step& step = batch.step;
  // A row outside the step goes to the nearer end, where the back end refuses it or finds it among the held rows.
  const auto is_own = [first, end, last = size_of(tokens) - 1](int row) {
    return std::clamp(row, 0, last) >= first && std::clamp(row, 0, last) < end;
  };
  for (int index = 0; index < size_of(outputs); ++index) {
    if (!is_own(outputs[index].row)) continue;
    batch.outputs.push_back(index);
    step.outputs.emplace_back(outputs[index]).row -= first;
  }
  if (!step.outputs.empty()) {
    step.edits = edits;
    step.masks = masks;
  }
  for (int index = 0; index < size_of(hidden_rows); ++index) {
    if (!is_own(hidden_rows[index])) continue;
    batch.hidden_rows.push_back(index);
    step.hidden_rows.push_back(hidden_rows[index] - first);
  }
  if (!embedded_rows.empty()) {
    const int64_t width = std::ssize(embeddings) / std::ssize(embedded_rows);
    const int64_t from = std::ranges::lower_bound(embedded_rows, first) - embedded_rows.begin();
    const int64_t to = std::ranges::lower_bound(embedded_rows, end) - embedded_rows.begin();
    for (int64_t index = from; index < to; ++index) step.embedded_rows.push_back(embedded_rows[index] - first);
    step.embeddings = slice(embeddings, from * width, to * width);
  }
  for (const TwoWayRows& span : two_way) {
    if (is_own(span.first_row)) step.two_way.push_back({span.first_row - first, span.rows});
  }
  if (first == 0) {
    step.count_updates = count_updates;
    step.counted_tokens = counted_tokens;
  }
  return batch;
}

// Puts the equal parts of `values` at `places` of `whole`, which has `count` such parts.
void scatter(const std::vector<float>& values, std::span<const int> places, int64_t count, std::vector<float>& whole) {
  if (values.empty()) return;
  const int64_t width = std::ssize(values) / std::ssize(places);
  whole.resize(count * width);
  for (int index = 0; index < size_of(places); ++index) {
    std::copy_n(values.begin() + index * width, width, whole.begin() + places[index] * width);
  }
}

}  // namespace

int count_micro_batches(const Step& step, int stages, int least_rows, bool overlaps) {
  const int rows = std::max(size_of(step.tokens), overlaps ? size_of(step.sequences) * kRowsForASequence : 0);
  return std::clamp(rows / least_rows, 1, stages);
}

std::vector<MicroBatch> cut_step(const Step& step, int count, int least_rows) {
  // The last piece of a sequence has all its tentative rows, and one more.
  const std::vector<int> cuts = choose_cuts(step, count, std::max(least_rows / 4, kMaxTentative + 1));
  std::vector<MicroBatch> batches;
  for (size_t index = 0; index + 1 < cuts.size(); ++index) {
    batches.push_back(micro_batch(step, cuts[index], cuts[index + 1]));
  }
  return batches;
}

StepResult join_outputs(std::span<const MicroBatch> batches, std::span<const StepResult* const> results) {
  int outputs = 0;
  int hidden_rows = 0;
  for (const MicroBatch& batch : batches) {
    outputs += size_of(batch.outputs);
    hidden_rows += size_of(batch.hidden_rows);
  }
  StepResult whole{.samples = std::vector<Sample>(outputs)};
  for (size_t part = 0; part < batches.size(); ++part) {
    const MicroBatch& batch = batches[part];
    const StepResult& result = *results[part];
    for (size_t own = 0; own < batch.outputs.size(); ++own) whole.samples[batch.outputs[own]] = result.samples[own];
    scatter(result.logits, batch.outputs, outputs, whole.logits);
    scatter(result.hidden, batch.hidden_rows, hidden_rows, whole.hidden);
  }
  return whole;
}

}  // namespace lockstep
