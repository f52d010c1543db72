#include "backend/cuda/attention/plan.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <iterator>

#include "backend/common/two_way.h"
#include "base/error.h"

namespace lockstep::cuda {
namespace {

constexpr int kLongestWindow = 1 << 24;
constexpr int kWideValueColumns = 32;

int keys_of(const AttentionItem& item) { return item.end_key - item.first_key; }

// Some of a sequence's rows.
struct Run {
  int first;
  int end;
  bool is_two_way = false;
};

// All tokens of a tile have the same KV splits.
void add_tiles(const StepSequence& sequence, KeyHome home, const AttentionGeometry& geometry, int tile_tokens,
               const Run& run, std::vector<AttentionItem>& tiles) {
  const int window = geometry.window;
  for (int first = run.first, tokens = 0; first < run.end; first += tokens) {
    const int position = sequence.position + first;
    const int split_keys = kv_split_keys(geometry, position);
    tokens = std::min(tile_tokens, run.end - first);
    while (kv_split_keys(geometry, position + tokens - 1) != split_keys) --tokens;
    const int first_seen = window > 0 ? std::max(position - window + 1, 0) : 0;
    tiles.push_back({.tokens = tokens,
                     .first_row = sequence.first_row + first,
                     .position = position,
                     .run_position = sequence.position,
                     .home = home,
                     .first_key = first_seen / kPageTokens * kPageTokens,
                     .end_key = run.is_two_way ? sequence.position + run.end : position + tokens,
                     .split_keys = split_keys,
                     .two_way = run.is_two_way});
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

int blocks_of(const AttentionItem& item) { return ceil_div(keys_of(item), kPageTokens); }

// Blocks start in the order of their items, so the short ones fill the gaps at the end.
void sort_longest_first(std::vector<AttentionItem>& items) { std::ranges::stable_sort(items, std::greater(), keys_of); }

// The keys that each SM would read, if all had the same number.
double fair_share(const std::vector<AttentionItem>& items, int item_blocks, const GpuFeatures& features) {
  int64_t keys = 0;
  for (const AttentionItem& item : items) keys += keys_of(item);
  return static_cast<double>(keys) * item_blocks / features.sms;
}

// Gives an item to each KV split of the tiles that would hold up the rest, as long as the partials buffer lasts. Those
// are the tiles of more than `tolerable_keys`, and the last `stragglers`.
std::vector<AttentionItem> split_tiles(std::vector<AttentionItem> tiles, const AttentionGeometry& geometry,
                                       double tolerable_keys, int stragglers, int64_t partials_bytes) {
  sort_longest_first(tiles);
  const int64_t row_capacity =
      partials_bytes / (int64_t{4} * geometry.kv_heads * partial_row_floats(geometry.head_size));
  std::vector<AttentionItem> items;
  int partial_rows = 0;
  int64_t left = std::ssize(tiles);
  for (AttentionItem item : tiles) {
    const bool holds_up = left-- <= stragglers || keys_of(item) > tolerable_keys;
    const int end_key = item.end_key;
    const int parts = (end_key - 1) / item.split_keys - item.first_key / item.split_keys + 1;
    const int rows = parts * item.tokens * geometry.group;
    if (parts == 1 || !holds_up || partial_rows + rows > row_capacity) {
      items.push_back(item);
      continue;
    }
    item.parts = parts;
    item.first_partial_row = partial_rows;
    for (; item.part < parts; ++item.part, item.first_key = item.end_key) {
      item.end_key = std::min(end_key, item.split_end(item.first_key));
      items.push_back(item);
    }
    partial_rows += rows;
  }
  if (partial_rows > 0) sort_longest_first(items);
  return items;
}

int record_bytes_of_block(const AttentionItem& item, const AttentionGeometry& geometry) {
  return geometry.kv_heads * weight_record_bytes(item.tokens * geometry.group);
}

// Cuts the keys of the second pass's items into those of the first, so that they all run at once: two to an SM. A few
// blocks of keys are all on chip before the queries are known, so while there are few, each SM gets one item, and the
// step's own keys get their own.
void add_first_pass(const AttentionGeometry& geometry, const GpuFeatures& features, AttentionWork& work) {
  constexpr int kMostBlocks = 16;
  int blocks = 0;
  for (const AttentionItem& item : work.value_items) blocks += blocks_of(item) * geometry.kv_heads;
  const bool are_few = blocks <= 2 * features.sms;
  const auto last_is_apart = [&](const AttentionItem& whole) { return are_few && whole.end_key > whole.run_position; };
  const auto items_of = [&](int most_blocks) {
    int items = 0;
    for (const AttentionItem& whole : work.value_items) {
      items += last_is_apart(whole) ? 1 + ceil_div(blocks_of(whole) - 1, most_blocks)
                                    : ceil_div(blocks_of(whole), most_blocks);
    }
    return items;
  };
  int wanted = 1;
  while (wanted < kMostBlocks && items_of(wanted) * geometry.kv_heads > (are_few ? 1 : 2) * features.sms) ++wanted;
  for (const AttentionItem& whole : work.value_items) {
    const auto add = [&](int first, int end) {
      AttentionItem& item = work.decode_items.emplace_back(whole);
      item.first_key += first * kPageTokens;
      item.end_key = std::min(whole.end_key, whole.first_key + end * kPageTokens);
      item.parts = 1;
      item.hands_over = whole.hands_over != 0 && whole.part > 0 && first == 0 ? 1 : 0;
      item.first_record_byte += first * record_bytes_of_block(whole, geometry);
    };
    const int shared = blocks_of(whole) - (last_is_apart(whole) ? 1 : 0);
    if (last_is_apart(whole)) add(shared, shared + 1);
    const int pieces = ceil_div(shared, wanted);
    for (int i = 0; i < pieces; ++i) add(shared * i / pieces, shared * (i + 1) / pieces);
  }
}

// A kernel that merges splits costs more than waiting for them does. The blocks that wait must leave an SM free.
void mark_handovers(const AttentionGeometry& geometry, const GpuFeatures& features, AttentionWork& work) {
  const auto is_part = [](const AttentionItem& item) { return item.parts > 1; };
  const int64_t blocks = std::ssize(work.value_items) * geometry.kv_heads * geometry.head_size / kWideValueColumns;
  if (blocks >= features.sms || std::ranges::any_of(work.decode_items, is_part)) return;
  for (AttentionItem& item : work.value_items)
    item.hands_over = is_part(item) && item.parts <= kMostHandedParts ? 1 : 0;
}

// While all keys and values fit L2 well, they are fetched there before the queries are known.
void mark_prefetches(std::vector<AttentionItem>& items, const AttentionGeometry& geometry) {
  constexpr int64_t kMostPrefetchedBytes = 16 << 20;
  int64_t blocks = 0;
  for (const AttentionItem& item : items) blocks += blocks_of(item);
  if (4 * blocks * geometry.kv_heads * kPageTokens * geometry.head_size > kMostPrefetchedBytes) return;
  for (AttentionItem& item : items) item.prefetches = 1;
}

// Lists are padded to a few lengths, so that few CUDA graphs have to be recorded.
void pad_by_halves(std::vector<AttentionItem>& items) {
  items.resize(round_up(items.size(), std::max<size_t>(16, std::bit_floor(items.size()) / 2)));
}

void pad_to_power_of_two(std::vector<AttentionItem>& items) {
  if (!items.empty()) items.resize(std::bit_ceil(items.size()));
}

// A tile that would hold up the rest is cut into its KV splits, and a split that still would takes two passes.
void plan_decode(std::vector<AttentionItem> tiles, const AttentionGeometry& geometry, const GpuFeatures& features,
                 AttentionWork& work) {
  // One block reads this much of keys and values in the time that a second pass would add.
  constexpr double kQuickBytes = 128 << 10;
  const double tolerable_keys =
      std::max(1.5 * fair_share(tiles, geometry.kv_heads, features), kQuickBytes / (4 * geometry.head_size));
  int64_t record_byte = kFirstRecordByte;
  for (AttentionItem& item : split_tiles(std::move(tiles), geometry, tolerable_keys, 0, kFirstRecordByte)) {
    const int64_t bytes = int64_t{blocks_of(item)} * record_bytes_of_block(item, geometry);
    // A tile's short last split follows the others, since one pass over it would outlast their first.
    const int keys = item.parts > 1 ? item.split_keys : keys_of(item);
    const bool is_one_split = item.end_key <= item.split_end(item.first_key);
    if (keys <= tolerable_keys || !is_one_split || record_byte + bytes > kPartialsBytes) {
      work.decode_items.push_back(item);
      continue;
    }
    item.first_record_byte = static_cast<int32_t>(record_byte);
    work.value_items.push_back(item);
    record_byte += bytes;
  }
  mark_handovers(geometry, features, work);
  add_first_pass(geometry, features, work);
  mark_prefetches(work.decode_items, geometry);
  pad_by_halves(work.decode_items);
  pad_to_power_of_two(work.value_items);
}

// A prefill tile keeps all of a KV split on one SM. Early in a sequence, that is too slow for a run of a few tokens.
bool takes_decode_tiles(const Step& step, const StepSequence& sequence, const AttentionGeometry& geometry) {
  bool has_two_way = false;
  for_each_run(step, sequence, geometry.window, [&](int, int, bool is_two_way) { has_two_way |= is_two_way; });
  const int most_tokens = sequence.position < 2 * kLongestKvSplit ? 2 * kDecodeRunTokens : kDecodeRunTokens;
  return !has_two_way && sequence.rows <= most_tokens && geometry.group <= kDecodeTileRows;
}

int blocks_per_prefill_tile(const AttentionGeometry& geometry) {
  return geometry.kv_heads * geometry.head_size / prefill_tile_columns(geometry.head_size);
}

// While SMs would be idle, a wgmma tile gets rows for only one of its two warpgroups.
int prefill_tile_tokens(const Step& step, const AttentionGeometry& geometry, const GpuFeatures& features) {
  const int fewest_tokens = kMmaTileRows / geometry.group;
  int tiles = 0;
  for (const StepSequence& sequence : step.sequences) {
    if (!takes_decode_tiles(step, sequence, geometry)) tiles += ceil_div(sequence.rows, fewest_tokens);
  }
  const bool are_few = tiles * blocks_per_prefill_tile(geometry) <= features.sms;
  return are_few ? fewest_tokens : prefill_tile_rows(features) / geometry.group;
}

std::vector<AttentionItem> plan_prefill(std::vector<AttentionItem> tiles, const AttentionGeometry& geometry,
                                        const GpuFeatures& features) {
  const int tile_blocks = blocks_per_prefill_tile(geometry);
  // A prefill tile has many partial rows to write, so it is split less readily than one of decode.
  const double tolerable_keys = 1.5 * fair_share(tiles, tile_blocks, features);
  const int last_wave = static_cast<int>(tiles.size()) * tile_blocks % features.sms;
  const int stragglers = 3 * last_wave < 2 * features.sms ? ceil_div(last_wave, tile_blocks) : 0;
  return split_tiles(std::move(tiles), geometry, tolerable_keys, stragglers, kPartialsBytes);
}

TileSections append_tiles(std::vector<int32_t>& words, const std::vector<AttentionItem>& items,
                          const std::vector<AttentionItem>& value_items) {
  std::vector<AttentionItem> reductions;
  const auto is_first_of_several = [](const AttentionItem& item) {
    return item.parts > 1 && item.part == 0 && item.hands_over == 0;
  };
  std::ranges::copy_if(items, std::back_inserter(reductions), is_first_of_several);
  std::ranges::copy_if(value_items, std::back_inserter(reductions), is_first_of_several);
  pad_to_power_of_two(reductions);
  TileSections sections{append(words, items), append(words, value_items), append(words, reductions)};
  for (const AttentionItem& tile : reductions) sections.reduce_tokens = std::max(sections.reduce_tokens, tile.tokens);
  for (const AttentionItem& item : items) sections.keys += keys_of(item);
  for (const AttentionItem& item : value_items) sections.value_pass_keys += keys_of(item);
  return sections;
}

}  // namespace

// Short splits make decode quicker, but cost prefill a merge each. Up to heads of 128 that happens in registers. Wider
// heads merge through memory, which takes as long as 130 keys.
int kv_split_keys(const AttentionGeometry& geometry, int position) {
  const int reach = geometry.window > 0 ? std::min(position, geometry.window - 1) : position;
  if (geometry.head_size <= 128) return reach < 4096 ? 256 : reach < 8192 ? 512 : reach < 32768 ? 1024 : 2048;
  // Early on, a reduction would cost decode more than a second split saves it.
  return reach >= 3072 && reach < 8192 ? 2048 : kLongestKvSplit;
}

AttentionWork plan_attention(const Step& step, const AttentionGeometry& geometry, const GpuFeatures& features) {
  AttentionWork work;
  std::vector<AttentionItem> decode_tiles;
  std::vector<AttentionItem> prefill_tiles;
  const int prefill_tokens = prefill_tile_tokens(step, geometry, features);
  int staged_blocks = 0;
  for (const StepSequence& sequence : step.sequences) {
    const KeyHome home = find_home(sequence, geometry.window, staged_blocks);
    if (takes_decode_tiles(step, sequence, geometry)) {
      add_tiles(sequence, home, geometry, kDecodeTileRows / geometry.group, {0, sequence.rows}, decode_tiles);
      continue;
    }
    for_each_run(step, sequence, geometry.window, [&](int first, int end, bool is_two_way) {
      add_tiles(sequence, home, geometry, prefill_tokens, {first, end, is_two_way}, prefill_tiles);
    });
    add_prefill_tokens(sequence, home, geometry.window, work);
  }
  plan_decode(std::move(decode_tiles), geometry, features, work);
  work.prefill_items = plan_prefill(std::move(prefill_tiles), geometry, features);
  return work;
}

int value_pass_columns(int items, const AttentionShape& shape, const GpuFeatures& features) {
  return items * shape.kv_heads * shape.head_size / 16 <= 2 * features.sms ? 16 : kWideValueColumns;
}

void AttentionSections::add_layout(std::vector<int>& layout) const {
  for (const TileSections& tiles : {decode_tiles, prefill_tiles}) {
    layout.insert(layout.end(),
                  {tiles.items.count, tiles.value_items.count, tiles.reductions.count, tiles.reduce_tokens});
  }
  layout.insert(layout.end(), {prefill_tokens.count, kept_tokens.count});
}

AttentionSections append_attention(std::vector<int32_t>& words, const Step& step, const AttentionGeometry& geometry,
                                   const GpuFeatures& features) {
  const AttentionWork work = plan_attention(step, geometry, features);
  return {append_tiles(words, work.decode_items, work.value_items), append_tiles(words, work.prefill_items, {}),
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
    fail("the CUDA back end runs attention heads of 64, 128, 256 or 512 values, not {}", shape.head_size);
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
