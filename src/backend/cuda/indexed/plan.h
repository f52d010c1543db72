// The layout and the division of work of indexed GQA. Its indexer is planned and its top-k taken as MLA's is.
#pragma once

#include <algorithm>
#include <cstdint>

#include "backend/cuda/mla/plan.h"

namespace lockstep::cuda {

// A layer's part of a page, in BF16 but for the last:
//   [KV head][64 tokens][key | value]
//   [16 pools][key]
//   [64 tokens][indexer key]      as they came, because a sequence may resume in the middle of any pool
//   [16 pools][4 words]           the RoPE position of its first token
LOCKSTEP_HOST_DEVICE constexpr int indexed_pools_offset(int kv_heads, int head_size) {
  return kv_heads * kPageTokens * 4 * head_size;
}
LOCKSTEP_HOST_DEVICE constexpr int indexed_tokens_offset(int pools_offset, int index_size) {
  return pools_offset + kPagePools * 2 * index_size;
}
LOCKSTEP_HOST_DEVICE constexpr int indexed_positions_offset(int pools_offset, int index_size) {
  return indexed_tokens_offset(pools_offset, index_size) + kPageTokens * 2 * index_size;
}

inline int64_t layer_bytes(const IndexedShape& shape) {
  const int pools_offset = indexed_pools_offset(shape.attention.kv_heads, shape.attention.head_size);
  return indexed_positions_offset(pools_offset, shape.indexer.head_size) + kPagePools * 16;
}

// The order of summation. A token's keys are numbered by place in its list. Each KV split of so many is a softmax of
// its own, and the splits are merged first to last.
inline constexpr int kIndexedSplitKeys = 64;
// A block takes so many query heads of one token and KV head.
inline constexpr int kIndexedTileHeads = 16;

LOCKSTEP_HOST_DEVICE constexpr int indexed_keys(int position, int chosen) {
  return position + 1 < (chosen + 1) * kPoolTokens ? position + 1 : chosen * kPoolTokens + (position + 1) % kPoolTokens;
}
LOCKSTEP_HOST_DEVICE constexpr int most_indexed_splits(int chosen) {
  return ceil_div((chosen + 1) * kPoolTokens - 1, kIndexedSplitKeys);
}
// What a block leaves of one head and split: [unnormalised weighted values | softmax base | sum of weights | padding].
LOCKSTEP_HOST_DEVICE constexpr int indexed_partial_floats(int head_size) { return head_size + 4; }

inline int indexed_tiles(const AttentionShape& shape) {
  return shape.kv_heads * ceil_div(shape.heads / shape.kv_heads, kIndexedTileHeads);
}

// The blocks that share a token's splits. With one, it merges them itself, and otherwise a second kernel does.
inline int plan_indexed_blocks(const IndexedShape& shape, int tokens, const GpuFeatures& features) {
  const int splits = most_indexed_splits(shape.indexer.chosen);
  const int64_t bytes =
      int64_t{4} * tokens * shape.attention.heads * splits * indexed_partial_floats(shape.attention.head_size);
  const int tiles = tokens * indexed_tiles(shape.attention);
  return bytes > kPartialsBytes ? 1 : std::clamp(3 * features.sms / tiles, 1, splits);
}

// With no heads, the plan of MLA is that of its indexer alone.
inline LatentGeometry geometry_of(const IndexedShape& shape) { return {0, shape.indexer.heads, shape.indexer.chosen}; }

// The workspace holds each token's list of chosen pools, and then its rotated queries with the indexer's.
inline int64_t indexed_lists_bytes(const IndexedShape& shape, int step_rows) {
  return int64_t{4} * step_rows * list_words(shape.indexer.chosen);
}
inline int64_t workspace_bytes(const IndexedShape& shape, int step_rows) {
  return indexed_lists_bytes(shape, step_rows) +
         int64_t{2} * step_rows * (shape.attention.output_width() + shape.indexer.query_width());
}

// Fails on a shape that no kernel runs.
void check_shape(const IndexedShape& shape);

}  // namespace lockstep::cuda
