// How a step's attention is divided among blocks. A run is one sequence's tokens in the step: decode if it has few,
// and otherwise prefill. Apart from kv_split_keys, no choice made here changes a bit.
#pragma once

#include <compare>
#include <cstdint>
#include <vector>

#include "backend/cuda/attention/kv_cache.h"
#include "backend/cuda/runtime/features.h"
#include "backend/cuda/runtime/sections.h"
#include "backend/shapes.h"
#include "backend/step.h"

namespace lockstep::cuda {

// A tile's rows are (token, query head) pairs, over the query heads that share one KV head.
inline constexpr int kDecodeTileRows = 16;
inline constexpr int kMmaTileRows = 64;
inline constexpr int kWgmmaTileRows = 128;
inline constexpr int kDecodeRunTokens = 8;

inline int prefill_tile_rows(const GpuFeatures& features) {
  return features.has(kWgmma) ? kWgmmaTileRows : kMmaTileRows;
}

// A prefill tile's accumulators for heads of 512 overflow the registers, so two blocks share its value columns.
LOCKSTEP_HOST_DEVICE constexpr int prefill_tile_columns(int head_size) { return head_size < 256 ? head_size : 256; }

inline int column_blocks(const AttentionShape& shape) {
  return shape.head_size / prefill_tile_columns(shape.head_size);
}

struct AttentionGeometry {
  int group = 0;
  int kv_heads = 0;
  int head_size = 0;
  int window = 0;
  auto operator<=>(const AttentionGeometry&) const = default;  // NOLINT(modernize-use-nullptr)
};

inline AttentionGeometry geometry_of(const AttentionShape& shape) {
  return {shape.heads / shape.kv_heads, shape.kv_heads, shape.head_size, shape.window};
}

inline constexpr int kLongestKvSplit = 4096;

// The length of a query's KV splits, which lie at its multiples. Each split is summed from zero, and they are merged
// first to last, whether one block does them all or each has its own. So the length may depend on nothing but the layer
// and the query's position.
int kv_split_keys(const AttentionGeometry& geometry, int position);

// What a block leaves of one KV split: [unnormalised weighted values | softmax base | sum of weights | padding].
LOCKSTEP_HOST_DEVICE constexpr int partial_row_floats(int head_size) { return head_size + 4; }

// Decode in two passes spreads one KV split over many SMs. In the first, blocks share the keys, and leave a record of
// the softmax weights of each KV block and head. In the second they share the value columns.
LOCKSTEP_HOST_DEVICE constexpr int weight_record_bytes(int rows) { return rows * (2 * kPageTokens + 32); }

// The value columns of a block of the second pass. Narrow blocks hold more keys on chip, and wide ones read memory
// better.
int value_pass_columns(int items, const AttentionShape& shape, const GpuFeatures& features);

// The most KV splits of a tile that the second pass merges itself.
inline constexpr int kMostHandedParts = 4;

// Records take the end of the partials buffer.
inline constexpr int kFirstRecordByte = kPartialsBytes / 2;

// One block's work for each key head: a tile of one sequence's tokens against all its keys or some of them.
struct alignas(16) AttentionItem {
  int32_t tokens = 0;  // 0 pads a list
  int32_t first_row = 0;
  int32_t position = 0;
  int32_t run_position = 0;  // where this step's tokens of the sequence begin
  KeyHome home;
  int32_t first_key = 0;  // a multiple of kPageTokens
  int32_t end_key = 0;
  int32_t split_keys = 0;
  int32_t parts = 1;  // items that share the tile; a later kernel merges their partial rows
  int32_t part = 0;
  int32_t first_partial_row = 0;
  int32_t first_record_byte = 0;  // in the partials buffer; 0 unless the item is part of a decode in two passes
  int16_t prefetches = 0;         // whether its keys and values are to be fetched into L2 ahead of time
  int16_t two_way = 0;            // whether its tokens see all keys up to `end_key`; only in prefill
  // In the second pass, the tile's parts hand their partial rows to part 0, and no later kernel merges them. In the
  // first, the item clears the rows of its `part` for that.
  int32_t hands_over = 0;

  LOCKSTEP_HOST_DEVICE int split_end(int key) const { return (key | (split_keys - 1)) + 1; }
};

// A token of a prefill run, whose key and value a kernel of their own writes to the cache.
struct AttentionToken {
  int32_t row = 0;
  int32_t position = 0;
  KeyHome home;
  int32_t has_query = 1;
};

struct AttentionWork {
  std::vector<AttentionItem> decode_items;  // with those of the first pass
  std::vector<AttentionItem> value_items;   // the second pass
  std::vector<AttentionItem> prefill_items;
  std::vector<AttentionToken> prefill_tokens;
  std::vector<AttentionToken> kept_tokens;  // staged, and written to their ring after attention
};

// Without a window, the step must list every sequence's pages.
AttentionWork plan_attention(const Step& step, const AttentionGeometry& geometry, const GpuFeatures& features);

struct TileSections {
  Section items;
  Section value_items;
  Section reductions;     // the first item of each tile that several share
  int reduce_tokens = 0;  // the most tokens in one of the reductions
  int64_t keys = 0;       // summed over the items
  int64_t value_pass_keys = 0;
};

struct AttentionSections {
  TileSections decode_tiles;
  TileSections prefill_tiles;
  Section prefill_tokens;
  Section kept_tokens;

  // Appends the numbers that decide grids and kernel arguments, for the key of a CUDA graph.
  void add_layout(std::vector<int>& layout) const;
};

AttentionSections append_attention(std::vector<int32_t>& words, const Step& step, const AttentionGeometry& geometry,
                                   const GpuFeatures& features);

// The workspace is [rotated queries | staged KV blocks]. Rotated queries usually wait in the output rows, and take no
// room here. With several column blocks they cannot: one block could overwrite them before another has read them.
int64_t query_bytes(const AttentionShape& shape, int step_rows);
int64_t workspace_bytes(const AttentionShape& shape, KvType type, int step_rows);

// Fails on a shape that no kernel runs.
void check_shape(const AttentionShape& shape);

}  // namespace lockstep::cuda
