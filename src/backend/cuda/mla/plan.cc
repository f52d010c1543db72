#include "backend/cuda/mla/plan.h"

#include <algorithm>

#include "base/error.h"

namespace lockstep::cuda {
namespace {

using IndexRound = Round<IndexItem, IndexChoice>;
using AttentionRound = Round<LatentItem, LatentItem>;

// How many of the run's first rows see no more pools than may be chosen, and so read every key without the indexer.
int count_dense_rows(const StepSequence& sequence, const LatentGeometry& geometry) {
  if (geometry.index_heads == 0) return sequence.rows;
  return std::clamp((geometry.chosen + 1) * kPoolTokens - 1 - sequence.position, 0, sequence.rows);
}

std::vector<LatentToken> list_tokens(const Step& step) {
  std::vector<LatentToken> tokens;
  for (const StepSequence& sequence : step.sequences) {
    for (int i = 0; i < sequence.rows; ++i) {
      const int position = sequence.position + i;
      tokens.push_back({step.pages[sequence.first_page + position / kPageTokens], position, i});
    }
  }
  return tokens;
}

std::vector<IndexItem> spread_pools(const std::vector<IndexItem>& tiles, const GpuFeatures& features) {
  int passes = 0;
  for (const IndexItem& tile : tiles) passes += ceil_div(tile.end_pool, kIndexPassPools);
  const int item_pools = ceil_div(passes, 8 * features.sms) * kIndexPassPools;
  std::vector<IndexItem> items;
  for (IndexItem item : tiles) {
    for (const int pools = item.end_pool; item.first_pool < pools; item.first_pool += item_pools) {
      item.end_pool = std::min(pools, item.first_pool + item_pools);
      items.push_back(item);
    }
  }
  return items;
}

std::vector<IndexRound> plan_index(const Step& step, const LatentGeometry& geometry, const GpuFeatures& features) {
  const int tile_tokens = kIndexTileHeads / round_up(geometry.index_heads, kIndexHeadGroup);
  const int64_t capacity = kPartialsBytes / 4;
  std::vector<IndexRound> rounds;
  int64_t used = capacity;
  for (const StepSequence& sequence : step.sequences) {
    for (int first = count_dense_rows(sequence, geometry); first < sequence.rows; first += tile_tokens) {
      IndexItem tile{.tokens = std::min(tile_tokens, sequence.rows - first),
                     .first_row = sequence.first_row + first,
                     .position = sequence.position + first,
                     .first_page = sequence.first_page};
      tile.end_pool = (tile.position + tile.tokens) / kPoolTokens;
      tile.score_stride = round_up(tile.end_pool, kIndexWarpPools);
      const int64_t scores = int64_t{tile.tokens} * tile.score_stride;
      if (scores > capacity) fail("the CUDA back end cannot choose among {} tokens", tile.position);
      if (used + scores > capacity) {
        rounds.emplace_back();
        used = 0;
      }
      tile.first_score = static_cast<int32_t>(used);
      used += scores;
      rounds.back().items.push_back(tile);
      for (int i = 0; i < tile.tokens; ++i) {
        rounds.back().finishes.push_back(
            {tile.position + i + 1, tile.first_row + i, tile.first_page, tile.first_score + i * tile.score_stride});
      }
    }
  }
  for (IndexRound& round : rounds) round.items = spread_pools(round.items, features);
  return rounds;
}

// Cuts the (token, head) rows of `tokens` tokens into tiles. `run` gives the fields that they share.
void add_tiles(const LatentItem& run, int tokens, int heads, int tile_rows, std::vector<LatentItem>& tiles) {
  for (int first = 0; first < tokens * heads; first += tile_rows) {
    LatentItem& tile = tiles.emplace_back(run);
    tile.rows = std::min(tile_rows, tokens * heads - first);
    tile.first_row += first / heads;
    tile.first_head = first % heads;
    tile.visible += first / heads;
    tile.end_key = run.visible + (first + tile.rows - 1) / heads;
  }
}

std::vector<LatentItem> make_tiles(const Step& step, const LatentGeometry& geometry, int tile_rows) {
  std::vector<LatentItem> tiles;
  for (const StepSequence& sequence : step.sequences) {
    const int dense_rows = count_dense_rows(sequence, geometry);
    const LatentItem dense{.first_row = sequence.first_row,
                           .visible = sequence.position + 1,
                           .reads_alone = sequence.rows * geometry.heads <= tile_rows,
                           .source = sequence.first_page,
                           .old_keys = sequence.position};
    add_tiles(dense, dense_rows, geometry.heads, tile_rows, tiles);
    for (int i = dense_rows; i < sequence.rows; ++i) {
      const int row = sequence.first_row + i;
      const LatentItem listed{.first_row = row,
                              .visible = geometry.chosen * kPoolTokens + (sequence.position + i + 1) % kPoolTokens,
                              .is_listed = true,
                              .reads_alone = sequence.rows == 1 && geometry.heads <= tile_rows,
                              .source = row * list_words(geometry.chosen)};
      add_tiles(listed, 1, geometry.heads, tile_rows, tiles);
    }
  }
  return tiles;
}

int count_kv_splits(int keys) {
  int splits = 0;
  for (int key = 0; key < keys; key = mla_split_end(key)) ++splits;
  return splits;
}

// Tiles of 16 rows end sooner as long as each of their KV splits has about an SM to itself.
int choose_tile_rows(const Step& step, const LatentGeometry& geometry, const GpuFeatures& features) {
  if (!features.has(kWgmma)) return kMmaLatentRows;
  const int most_blocks = features.sms * 5 / 4;
  if (std::ssize(step.tokens) * geometry.heads > int64_t{most_blocks} * kMmaLatentRows) return kWgmmaLatentRows;
  int blocks = 0;
  for (const LatentItem& tile : make_tiles(step, geometry, kMmaLatentRows)) blocks += count_kv_splits(tile.end_key);
  return blocks <= most_blocks ? kMmaLatentRows : kWgmmaLatentRows;
}

void add_kv_splits(LatentItem item, std::vector<LatentItem>& items) {
  for (const int keys = item.end_key; item.first_key < keys; item.first_key = item.end_key) {
    item.end_key = std::min(keys, mla_split_end(item.first_key));
    items.push_back(item);
    item.first_partial_row += item.rows;
  }
}

// Gives a block to each KV split of the tiles that would end later than the whole step would if all were split.
std::vector<AttentionRound> plan_attention(const std::vector<LatentItem>& tiles, int tile_rows,
                                           const GpuFeatures& features) {
  // Starting a block, writing its partial rows and merging them takes about as long as so many keys.
  const int split_cost = tile_rows == kWgmmaLatentRows ? 384 : 64;
  int64_t all_keys = 0;
  for (const LatentItem& tile : tiles) all_keys += tile.end_key + count_kv_splits(tile.end_key) * split_cost;
  const int64_t tolerable_keys = all_keys / features.sms;
  const int64_t capacity = kPartialsBytes / (4 * kPartialLatentFloats);
  std::vector<AttentionRound> rounds(1);
  int used = 0;
  for (LatentItem tile : tiles) {
    const int parts = tile.end_key > tolerable_keys ? count_kv_splits(tile.end_key) : 1;
    if (parts == 1 || parts * tile.rows > capacity) {
      rounds.front().items.push_back(tile);
      continue;
    }
    if (used + parts * tile.rows > capacity) {
      rounds.emplace_back();
      used = 0;
    }
    tile.parts = parts;
    tile.first_partial_row = used;
    used += parts * tile.rows;
    rounds.back().finishes.push_back(tile);
    add_kv_splits(tile, rounds.back().items);
  }
  const auto blocks_of = [](const LatentItem& item) { return ceil_div(item.end_key - item.first_key, kKeyBlock); };
  for (AttentionRound& round : rounds) std::ranges::stable_sort(round.items, std::greater(), blocks_of);
  return rounds;
}

}  // namespace

LatentWork plan_latent(const Step& step, const LatentGeometry& geometry, const GpuFeatures& features) {
  LatentWork work{.tokens = list_tokens(step), .tile_rows = choose_tile_rows(step, geometry, features)};
  if (geometry.index_heads > 0) work.index_rounds = plan_index(step, geometry, features);
  work.attention_rounds = plan_attention(make_tiles(step, geometry, work.tile_rows), work.tile_rows, features);
  return work;
}

}  // namespace lockstep::cuda
