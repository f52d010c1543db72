// How a step's MLA is divided among blocks. No choice that plan_latent makes changes a bit.
#pragma once

#include <compare>
#include <cstdint>
#include <vector>

#include "backend/cuda/runtime/features.h"
#include "backend/cuda/runtime/sections.h"
#include "backend/shapes.h"
#include "backend/step.h"

namespace lockstep::cuda {

struct LatentGeometry {
  int heads = 0;
  int index_heads = 0;  // 0 when attention is dense
  int chosen = 0;
  auto operator<=>(const LatentGeometry&) const = default;  // NOLINT(modernize-use-nullptr)
};

inline LatentGeometry geometry_of(const LatentShape& shape) {
  return {shape.heads, shape.indexer.heads, shape.indexer.chosen};
}

inline constexpr int kLatentSize = 512;
inline constexpr int kSharedKeySize = 64;
inline constexpr int kIndexSize = 128;
inline constexpr int kPoolTokens = 4;
inline constexpr int kPagePools = kPageTokens / kPoolTokens;

// A layer's part of a page, in BF16:
//   [64 tokens][latent | shared key]
//   [16 pools][key]                     with an indexer
//   [64 tokens][indexer key | gate]     as they came, because a sequence may resume in the middle of any pool
LOCKSTEP_HOST_DEVICE constexpr int latent_row_bytes(int shared_size) { return 2 * (kLatentSize + shared_size); }
LOCKSTEP_HOST_DEVICE constexpr int pool_keys_offset(int shared_size) {
  return kPageTokens * latent_row_bytes(shared_size);
}
inline constexpr int kPoolKeysBytes = kPagePools * kIndexSize * 2;
inline constexpr int kPoolInputBytes = 2 * kIndexSize * 2;

// MLA's order of summation. A token's keys are numbered by position, or by place in its list of chosen pools. They
// enter an online softmax in blocks of 32, within KV splits that each start from zero and are merged first to last.
inline constexpr int kKeyBlock = 32;
LOCKSTEP_HOST_DEVICE constexpr int mla_split_end(int key) {
  return (key | (key < 4096 ? 255 : key < 16384 ? 511 : key < 65536 ? 1023 : 2047)) + 1;
}

// A row is one head of one token. Tokens that read the same keys fill a tile one after another.
inline constexpr int kMmaLatentRows = 16;
inline constexpr int kWgmmaLatentRows = 64;
// What a block leaves of one KV split: [unnormalised weighted latents | softmax base | sum of weights | padding].
inline constexpr int kPartialLatentFloats = kLatentSize + 8;

// A block of the indexer keeps so many heads' queries, and scores so many pools at a time.
inline constexpr int kIndexTileHeads = 256;
inline constexpr int kIndexHeadGroup = 8;
inline constexpr int kIndexWarpPools = 2 * kPagePools;
inline constexpr int kIndexPassPools = 8 * kIndexWarpPools;

// A token's list names pools as page * kPagePools + place: the chosen ones in order, and then the incomplete one.
LOCKSTEP_HOST_DEVICE constexpr int list_words(int chosen) { return round_up(chosen + 1, 32); }

struct LatentToken {
  int32_t page = 0;
  int32_t position = 0;
  int32_t rows_before = 0;  // of its sequence, in this step
};

// Consecutive tokens of one sequence against a range of its pools.
struct alignas(16) IndexItem {
  int32_t tokens = 0;  // 0 pads a list
  int32_t first_row = 0;
  int32_t position = 0;
  int32_t first_page = 0;
  int32_t first_pool = 0;
  int32_t end_pool = 0;
  int32_t first_score = 0;  // in the partials buffer, of the first token and pool 0
  int32_t score_stride = 0;
};

// A token whose list is to be made.
struct alignas(16) IndexChoice {
  int32_t tokens_seen = 0;  // its position + 1; 0 pads a list
  int32_t row = 0;
  int32_t first_page = 0;
  int32_t first_score = 0;
};

// A tile of rows against all its keys, or against one KV split.
struct alignas(16) LatentItem {
  int32_t rows = 0;        // 0 pads a list
  int32_t first_row = 0;   // of the step
  int32_t first_head = 0;  //
  int32_t visible = 0;     // keys that the first token reads; each later token reads one more
  bool is_listed = false;
  bool reads_alone = false;  // no other tile of the step is likely to want its keys
  int32_t source = 0;        // where its list or its pages begin
  int32_t old_keys = 0;      // that earlier steps wrote, as far as the host knows
  int32_t first_key = 0;
  int32_t end_key = 0;
  int32_t parts = 1;  // items that share the tile; their partial rows follow one another
  int32_t first_partial_row = 0;
};

// As much work as the partials buffer holds at once: one launch fills it from `items`, and one consumes it.
template <class Item, class Epilogue>
struct Round {
  std::vector<Item> items;
  std::vector<Epilogue> finishes;
};

struct LatentWork {
  std::vector<LatentToken> tokens;
  std::vector<Round<IndexItem, IndexChoice>> index_rounds;
  // Here `finishes` has the first item of each tile whose KV splits are to be merged.
  std::vector<Round<LatentItem, LatentItem>> attention_rounds;
  int tile_rows = 0;
};

// The step must list every sequence's pages.
LatentWork plan_latent(const Step& step, const LatentGeometry& geometry, const GpuFeatures& features);

// A Round in the step descriptor.
struct RoundSections {
  Section items;
  Section finishes;
  int64_t loads = 0;     // of pools or keys, over all items
  int64_t products = 0;  // each load times the tokens or rows that it serves
};

struct LatentSections {
  Section tokens;
  std::vector<RoundSections> index_rounds;
  std::vector<RoundSections> attention_rounds;
  int tile_rows = 0;

  // Appends the numbers that decide grids and kernel arguments, for the key of a CUDA graph.
  void add_layout(std::vector<int>& layout) const;
};

LatentSections append_latent(std::vector<int32_t>& words, const Step& step, const LatentGeometry& geometry,
                             const GpuFeatures& features);

// A layer's part of a page.
int64_t layer_bytes(const LatentShape& shape);

// The workspace holds each token's list of chosen pools.
inline int64_t workspace_bytes(const LatentShape& shape, int step_rows) {
  return shape.indexer.heads > 0 ? int64_t{4} * step_rows * list_words(shape.indexer.chosen) : 0;
}

// Fails on a shape that no kernel runs.
void check_shape(const LatentShape& shape);

}  // namespace lockstep::cuda
