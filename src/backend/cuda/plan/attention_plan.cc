#include "backend/cuda/plan/attention_plan.h"

#include <algorithm>
#include <bit>

#include "base/error.h"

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

TileSections append_tiles(std::vector<int32_t>& words, const std::vector<AttentionItem>& items) {
  const std::vector<AttentionItem> folds = tiles_to_fold(items);
  TileSections sections{append(words, items), append(words, folds)};
  for (const AttentionItem& tile : folds) sections.fold_tokens = std::max(sections.fold_tokens, tile.tokens);
  for (const AttentionItem& item : items) sections.keys += item.end_key - item.first_key;
  return sections;
}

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

void AttentionSections::add_layout(std::vector<int>& layout) const {
  for (const TileSections& tiles : {short_tiles, long_tiles}) {
    layout.insert(layout.end(), {tiles.items.count, tiles.folds.count, tiles.fold_tokens});
  }
  layout.push_back(long_tokens.count);
}

AttentionSections append_attention(std::vector<int32_t>& words, const Step& step, const AttentionGeometry& geometry,
                                   const Machine& machine) {
  const AttentionWork work = plan_attention(step, geometry, machine);
  return {append_tiles(words, work.short_items), append_tiles(words, work.long_items), append(words, work.long_tokens)};
}

void check_shape(const AttentionShape& shape) {
  if (shape.head_size != 64 && shape.head_size != 128 && shape.head_size != 256) {
    fail("the CUDA back end runs attention heads of 64, 128 or 256 values, not {}; use --device cpu", shape.head_size);
  }
  if (shape.kv_heads < 1 || shape.heads % shape.kv_heads != 0 || shape.heads / shape.kv_heads > kLongTileRows) {
    fail("the CUDA back end cannot share {} key heads among {} query heads", shape.kv_heads, shape.heads);
  }
}

}  // namespace lockstep::cuda
