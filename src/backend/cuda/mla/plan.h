// How a step's latent attention is cut into blocks. No choice that plan_latent makes changes a bit.
#pragma once

#include "backend/cuda/mla/sections.h"

namespace lockstep::cuda {

inline constexpr int kLatentSize = 512;
inline constexpr int kSharedKeySize = 64;
inline constexpr int kIndexSize = 128;
inline constexpr int kPoolTokens = 4;
inline constexpr int kPagePools = kPageTokens / kPoolTokens;

// A layer's part of a page is [latent | shared key] for each token. With an indexer, the keys of its pools follow, and
// then each token's [key | gate] as it came, because a sequence may go on from the middle of any pool.
LOCKSTEP_HOST_DEVICE constexpr int latent_row_bytes(int shared_size) { return 2 * (kLatentSize + shared_size); }
LOCKSTEP_HOST_DEVICE constexpr int pool_keys_offset(int shared_size) {
  return kPageTokens * latent_row_bytes(shared_size);
}
inline constexpr int kPoolKeysBytes = kPagePools * kIndexSize * 2;
inline constexpr int kPoolInputBytes = 2 * kIndexSize * 2;

// A token's keys are numbered by position, or by place in its list of chosen pools. They are summed in blocks, within
// KV splits that each start from zero and are merged first to last. Short KV splits spread a decode step over more
// SMs; each costs a prefill one merge.
inline constexpr int kKeyBlock = 32;
LOCKSTEP_HOST_DEVICE constexpr int mla_split_end(int key) {
  return (key | (key < 4096 ? 255 : key < 16384 ? 511 : key < 65536 ? 1023 : 2047)) + 1;
}

// A row is one head of one token. Tokens that read the same keys fill a tile one after another.
inline constexpr int kMmaLatentRows = 16;
inline constexpr int kWgmmaLatentRows = 64;
// A partial row is the weighted latents, then the score that its weights are relative to, and their sum.
inline constexpr int kPartialLatentFloats = kLatentSize + 8;

// A block of the indexer keeps so many heads' queries, and scores so many pools at a time.
inline constexpr int kIndexTileHeads = 256;
inline constexpr int kIndexHeadGroup = 8;
inline constexpr int kIndexWarpPools = 2 * kPagePools;
inline constexpr int kIndexPassPools = 8 * kIndexWarpPools;

// A list names pools as page * kPagePools + place: the chosen ones in order, and then the open one.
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

// As much work as the partials buffer holds at once.
template <class Item, class Epilogue>
struct Round {
  std::vector<Item> items;
  std::vector<Epilogue> finishes;
};

struct LatentWork {
  std::vector<LatentToken> tokens;
  std::vector<Round<IndexItem, IndexChoice>> index_rounds;
  // A finish is the first item of a tile that several share.
  std::vector<Round<LatentItem, LatentItem>> attention_rounds;
  int tile_rows = 0;
};

// The step must list every sequence's pages.
LatentWork plan_latent(const Step& step, const LatentGeometry& geometry, const GpuFeatures& features);

}  // namespace lockstep::cuda
