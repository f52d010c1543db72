#include "backend/cuda/plan/mixer_plan.h"

#include <algorithm>
#include <bit>

namespace lockstep::cuda {
namespace {

void add_tiles(const StepSequence& sequence, int tile_tokens, std::vector<AttentionItem>& tiles) {
  for (int first = 0; first < sequence.rows; first += tile_tokens) {
    const int tokens = std::min(tile_tokens, sequence.rows - first);
    tiles.push_back({.tokens = tokens,
                     .first_row = sequence.first_row + first,
                     .position = sequence.position + first,
                     .run_position = sequence.position,
                     .first_page = sequence.first_page,
                     .end_key = sequence.position + first + tokens});
  }
}

int count_segments(int keys) {
  int segments = 0;
  for (int key = 0; key < keys; key = segment_end(key)) ++segments;
  return segments;
}

// Gives a block to each segment of the tiles that would hold up the rest, as long as scratch memory lasts.
// A tile stays whole up to `tolerance` times a multiprocessor's fair share of the keys.
std::vector<AttentionItem> split_longest(std::vector<AttentionItem> tiles, const AttentionGeometry& geometry,
                                         const Machine& machine, double tolerance) {
  const auto longer = [](const AttentionItem& a, const AttentionItem& b) {
    return a.end_key - a.first_key > b.end_key - b.first_key;
  };
  std::stable_sort(tiles.begin(), tiles.end(), longer);
  int64_t all_keys = 0;
  for (const AttentionItem& tile : tiles) all_keys += tile.end_key;
  const double tolerable_keys = tolerance * static_cast<double>(all_keys) * geometry.kv_heads / machine.sms;
  const int64_t row_capacity =
      machine.scratch_bytes / (int64_t{4} * geometry.kv_heads * partial_row_floats(geometry.head_size));

  std::vector<AttentionItem> items;
  int partial_rows = 0;
  for (AttentionItem item : tiles) {
    const int keys = item.end_key;
    const int parts = count_segments(keys);
    const int rows = parts * item.tokens * geometry.group;
    if (parts == 1 || keys <= tolerable_keys || partial_rows + rows > row_capacity) {
      items.push_back(item);
      continue;
    }
    item.parts = parts;
    item.first_partial_row = partial_rows;
    for (; item.part < parts; ++item.part, item.first_key = item.end_key) {
      item.end_key = std::min(keys, segment_end(item.first_key));
      items.push_back(item);
    }
    partial_rows += rows;
  }
  std::stable_sort(items.begin(), items.end(), longer);
  return items;
}

// Few different lengths mean few recorded graphs.
size_t padded_length(size_t items) { return round_up(items, std::max<size_t>(16, std::bit_floor(items) / 2)); }

}  // namespace

AttentionWork plan_attention(const Step& step, const AttentionGeometry& geometry, const Machine& machine) {
  AttentionWork work;
  for (const StepSequence& sequence : step.sequences) {
    if (sequence.rows <= kShortRunTokens && geometry.group <= kShortTileRows) {
      add_tiles(sequence, kShortTileRows / geometry.group, work.short_items);
      continue;
    }
    add_tiles(sequence, long_tile_rows(machine) / geometry.group, work.long_items);
    for (int i = 0; i < sequence.rows; ++i) {
      const int position = sequence.position + i;
      const int page = step.pages[sequence.first_page + position / kPageTokens];
      work.long_tokens.push_back({sequence.first_row + i, position, page});
    }
  }
  work.short_items = split_longest(std::move(work.short_items), geometry, machine, 0.75);
  work.short_items.resize(padded_length(work.short_items.size()));
  // Long tiles pay dearly for writing their partial rows.
  work.long_items = split_longest(std::move(work.long_items), geometry, machine, 2.5);
  return work;
}

std::vector<AttentionItem> tiles_to_fold(const std::vector<AttentionItem>& items) {
  std::vector<AttentionItem> tiles;
  for (const AttentionItem& item : items) {
    if (item.parts > 1 && item.part == 0) tiles.push_back(item);
  }
  if (!tiles.empty()) tiles.resize(std::bit_ceil(tiles.size()));
  return tiles;
}

DeltaWork plan_delta(const Step& step) {
  const int max_records = max_delta_records(static_cast<int>(step.tokens.size()));
  DeltaWork work;
  for (const StepSequence& sequence : step.sequences) {
    const int end = sequence.position + sequence.rows;
    DeltaRun run{.first_row = sequence.first_row,
                 .position = sequence.position,
                 .end = end,
                 .slot = sequence.state_slot,
                 .old_boundary = std::max(sequence.position - sequence.kept, 0) / kDeltaChunk * kDeltaChunk,
                 .new_boundary = (end - sequence.tentative) / kDeltaChunk * kDeltaChunk};
    const int chunks = ceil_div(end - run.old_boundary, kDeltaChunk);
    if (sequence.rows > 2 * kDeltaChunk && std::ssize(work.records) + chunks <= max_records) {
      run.first_record = static_cast<int>(work.records.size());
      for (int position = run.old_boundary; position < end; position += kDeltaChunk) {
        work.records.push_back({static_cast<int>(work.runs.size()), position});
      }
    }
    work.runs.push_back(run);
  }
  return work;
}

}  // namespace lockstep::cuda
