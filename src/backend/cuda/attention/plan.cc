#include "backend/cuda/attention/plan.h"

#include <algorithm>
#include <bit>

#include "base/error.h"

namespace lockstep::cuda {
namespace {

constexpr int kLongestWindow = 1 << 24;

int keys_of(const AttentionItem& item) { return item.end_key - item.first_key; }

void add_tiles(const StepSequence& sequence, KeyHome home, int window, int tile_tokens,
               std::vector<AttentionItem>& tiles) {
  for (int first = 0; first < sequence.rows; first += tile_tokens) {
    const int tokens = std::min(tile_tokens, sequence.rows - first);
    const int position = sequence.position + first;
    const int first_seen = window > 0 ? std::max(position - window + 1, 0) : 0;
    tiles.push_back({.tokens = tokens,
                     .first_row = sequence.first_row + first,
                     .position = position,
                     .run_position = sequence.position,
                     .home = home,
                     .first_key = first_seen / kPageTokens * kPageTokens,
                     .end_key = position + tokens});
  }
}

// The rest of a block that the ring already holds goes to the ring, so that no block lies in two places.
KeyHome find_home(const StepSequence& sequence, int window, int& staged_blocks) {
  if (window == 0) return {sequence.first_page};
  if (window - 1 + sequence.rows <= ring_blocks(window) * kPageTokens) return {sequence.state_slot};
  const KeyHome home{sequence.state_slot, ceil_div(sequence.position, kPageTokens), staged_blocks};
  staged_blocks += ceil_div(sequence.position + sequence.rows, kPageTokens) - home.first_staged_block;
  return home;
}

void add_prefill_tokens(const StepSequence& sequence, KeyHome home, int window, AttentionWork& work) {
  const int end = sequence.position + sequence.rows;
  const auto row_at = [&](int position) { return sequence.first_row + position - sequence.position; };
  for (int position = sequence.position; position < end; ++position) {
    work.prefill_tokens.push_back({row_at(position), position, home});
  }
  if (home.first_staged_block == KeyHome{}.first_staged_block) return;
  // Pad the last staged block: masked values must be finite, and the workspace may hold anything.
  for (int position = end; position % kPageTokens != 0; ++position) {
    work.prefill_tokens.push_back({row_at(end - 1), position, home, 0});
  }
  const int first_kept = std::max(home.first_staged_block * kPageTokens, end - kMaxTentative - window);
  for (int position = first_kept; position < end; ++position) {
    work.kept_tokens.push_back({row_at(position), position, {home.entry}, 0});
  }
}

int count_kv_splits(const AttentionItem& tile, int window) {
  int splits = 0;
  for (int key = tile.first_key; key < tile.end_key; key = kv_split_end(key, window)) ++splits;
  return splits;
}

// Gives a block to each KV split of the tiles that would hold up the rest, as long as the partials buffer lasts.
// A tile stays whole up to `tolerance` times an SM's fair share of the keys.
std::vector<AttentionItem> split_longest(std::vector<AttentionItem> tiles, const AttentionGeometry& geometry,
                                         const GpuFeatures& features, double tolerance) {
  const auto longer = [](const AttentionItem& a, const AttentionItem& b) { return keys_of(a) > keys_of(b); };
  std::stable_sort(tiles.begin(), tiles.end(), longer);
  int64_t all_keys = 0;
  for (const AttentionItem& tile : tiles) all_keys += keys_of(tile);
  const double tolerable_keys = tolerance * static_cast<double>(all_keys) * geometry.kv_heads / features.sms;
  const int64_t row_capacity =
      kPartialsBytes / (int64_t{4} * geometry.kv_heads * partial_row_floats(geometry.head_size));

  std::vector<AttentionItem> items;
  int partial_rows = 0;
  for (AttentionItem item : tiles) {
    const int end_key = item.end_key;
    const int parts = count_kv_splits(item, geometry.window);
    const int rows = parts * item.tokens * geometry.group;
    if (parts == 1 || keys_of(item) <= tolerable_keys || partial_rows + rows > row_capacity) {
      items.push_back(item);
      continue;
    }
    item.parts = parts;
    item.first_partial_row = partial_rows;
    for (; item.part < parts; ++item.part, item.first_key = item.end_key) {
      item.end_key = std::min(end_key, kv_split_end(item.first_key, geometry.window));
      items.push_back(item);
    }
    partial_rows += rows;
  }
  std::stable_sort(items.begin(), items.end(), longer);
  return items;
}

// Lists are padded to a few lengths, so that few CUDA graphs have to be recorded.
size_t padded_length(size_t items) { return round_up(items, std::max<size_t>(16, std::bit_floor(items) / 2)); }

TileSections append_tiles(std::vector<int32_t>& words, const std::vector<AttentionItem>& items) {
  const std::vector<AttentionItem> reductions = tiles_to_reduce(items);
  TileSections sections{append(words, items), append(words, reductions)};
  for (const AttentionItem& tile : reductions) sections.reduce_tokens = std::max(sections.reduce_tokens, tile.tokens);
  for (const AttentionItem& item : items) sections.keys += keys_of(item);
  return sections;
}

}  // namespace

AttentionWork plan_attention(const Step& step, const AttentionGeometry& geometry, const GpuFeatures& features) {
  AttentionWork work;
  int staged_blocks = 0;
  for (const StepSequence& sequence : step.sequences) {
    const KeyHome home = find_home(sequence, geometry.window, staged_blocks);
    if (sequence.rows <= kDecodeRunTokens && geometry.group <= kDecodeTileRows) {
      add_tiles(sequence, home, geometry.window, kDecodeTileRows / geometry.group, work.decode_items);
      continue;
    }
    add_tiles(sequence, home, geometry.window, prefill_tile_rows(features) / geometry.group, work.prefill_items);
    add_prefill_tokens(sequence, home, geometry.window, work);
  }
  work.decode_items = split_longest(std::move(work.decode_items), geometry, features, 0.75);
  work.decode_items.resize(padded_length(work.decode_items.size()));
  // A prefill tile has many partial rows to write, so it is split less readily.
  work.prefill_items = split_longest(std::move(work.prefill_items), geometry, features,
                                     2.5 * geometry.head_size / prefill_tile_columns(geometry.head_size));
  return work;
}

std::vector<AttentionItem> tiles_to_reduce(const std::vector<AttentionItem>& items) {
  std::vector<AttentionItem> tiles;
  for (const AttentionItem& item : items) {
    if (item.parts > 1 && item.part == 0) tiles.push_back(item);
  }
  if (!tiles.empty()) tiles.resize(std::bit_ceil(tiles.size()));
  return tiles;
}

void AttentionSections::add_layout(std::vector<int>& layout) const {
  for (const TileSections& tiles : {decode_tiles, prefill_tiles}) {
    layout.insert(layout.end(), {tiles.items.count, tiles.reductions.count, tiles.reduce_tokens});
  }
  layout.insert(layout.end(), {prefill_tokens.count, kept_tokens.count});
}

AttentionSections append_attention(std::vector<int32_t>& words, const Step& step, const AttentionGeometry& geometry,
                                   const GpuFeatures& features) {
  const AttentionWork work = plan_attention(step, geometry, features);
  return {append_tiles(words, work.decode_items), append_tiles(words, work.prefill_items),
          append(words, work.prefill_tokens), append(words, work.kept_tokens)};
}

int64_t query_bytes(const AttentionShape& shape, int step_rows) {
  return column_blocks(shape) > 1 ? int64_t{2} * step_rows * shape.output_width() : 0;
}

int64_t workspace_bytes(const AttentionShape& shape, KvType type, int step_rows) {
  return query_bytes(shape, step_rows) +
         (shape.window > 0 ? most_staged_blocks(step_rows) * block_bytes(shape, type) : 0);
}

void check_shape(const AttentionShape& shape) {
  if (shape.head_size != 64 && shape.head_size != 128 && shape.head_size != 256 && shape.head_size != 512) {
    fail("the CUDA back end runs attention heads of 64, 128, 256 or 512 values, not {}; use --device cpu",
         shape.head_size);
  }
  if (shape.window > kLongestWindow) {
    fail("the CUDA back end runs attention windows of up to {} tokens, not {}", kLongestWindow, shape.window);
  }
  if (!(shape.score_scale > 0)) fail("attention needs a score scale above 0, not {}", shape.score_scale);
  if (shape.heads / shape.kv_heads > kMmaTileRows) {
    fail("the CUDA back end cannot share {} key heads among {} query heads", shape.kv_heads, shape.heads);
  }
}

}  // namespace lockstep::cuda
