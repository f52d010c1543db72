// How one persistent launch shares out the grouped GEMMs of an MoE layer. A work item is a tile of one expert's tokens
// by 256 rows of its gate and up, or of its down. Blocks draw tickets, and each ticket stands for one item.
#pragma once

#include <cstdint>

#include "backend/cuda/moe/plan.h"

namespace lockstep::cuda {

inline constexpr int kItemRowTiles = 16;
inline constexpr int kItemRows = kItemRowTiles * kTileRows;
inline constexpr int kItemTokens = 128;
// A panel is so many bytes of each token's input: one span of the swizzle.
inline constexpr int kPanelBytes = 128;
inline constexpr int kMostGroupedStages = 8;
inline constexpr int kQueuedItems = 3;

// The layer's four matrices.
enum ExpertGemmId : uint8_t { kRoutedUp, kRoutedDown, kSharedUp, kSharedDown, kExpertGemms };

LOCKSTEP_HOST_DEVICE constexpr bool is_down(int gemm) { return gemm % 2 != 0; }

// Keeps the stages of different packings about the same size.
LOCKSTEP_HOST_DEVICE constexpr int grouped_stage_panels(Packing packing) {
  return weight_tile_bytes(packing) <= 768 ? 2 : 1;
}

// How a matrix is cut into items, and an item into stages.
struct ExpertGemmCut {
  int row_blocks = 0;
  int panels = 0;
  int stage_panels = 0;
  int steps = 0;
  int piece_bytes = 0;  // what a stage holds of one row tile
};

// NOLINTBEGIN(modernize-avoid-c-arrays): device code cannot call std::array

// An item in a block's queue. The result of token t's choice r is row r * tokens + t of the routed matrices' outputs.
struct alignas(16) GroupedItem {
  int gemm;
  int place;
  int row_block;
  int tokens;                               // 0 ends the queue
  int tile;                                 // counts the shared expert's tiles, then the routed ones
  int has_weights_alone;                    // no other tile reads them
  alignas(16) int input_rows[kItemTokens];  // [token % 8][token / 8]
  int output_rows[kItemTokens];
  float token_scales[kItemTokens];  // for gate and up
  float row_scales[kItemRows];
};

// The start of what follows the stages in shared memory.
struct GroupedHeader {
  uint64_t full[kMostGroupedStages];
  uint64_t empty[kMostGroupedStages];
  uint64_t posted[kQueuedItems];
  uint64_t finished[kQueuedItems];
  int requested_stages;
  GroupedItem items[kQueuedItems];
};

// The scales of one stage of native FP8.
struct alignas(16) StageScales {
  BlockScale weights[2];      // of each 128 rows
  float tokens[kItemTokens];  // for down
};

// What the native FP8 kernel keeps after the header.
struct Fp8Scratch {
  static constexpr int kWarps = 8;
  static constexpr int kStages = 4;
  static constexpr int kStagingRowBytes = kPanelBytes + 16;  // padded against bank conflicts

  StageScales scales[kStages];
  uint32_t peaks[kQueuedItems][2][kItemTokens / 2];
  alignas(16) uint8_t staging[kWarps][16][kStagingRowBytes];
};

// What the kernel for all other packings keeps there.
struct ExpandedScratch {
  static constexpr int kWarps = kItemRowTiles;

  alignas(16) uint8_t staging[kWarps][16][2 * kTileRows];
};

struct GroupedPlan {
  ExpertGemmCut cuts[kExpertGemms];
  int tile_tokens = 0;
  int tile_unit = 0;  // an expert's tokens are dealt evenly to its tiles, so many at a time
  int shared_tiles = 0;
  int lag_tiles = 0;    // by which down follows gate and up, so that it need not wait for them
  int lead_stages = 0;  // a block draws its next ticket when so many stages are left to request
  int blocks = 0;
  int threads = 0;

  // Shared memory is [input stages | weight stages | header | scratch].
  int stages = 0;
  int input_stage_bytes = 0;
  int weight_stage_bytes = 0;
  int header_offset = 0;
  int shared_bytes = 0;
};

// NOLINTEND(modernize-avoid-c-arrays)

struct Ticket {
  int gemm = kExpertGemms;  // past the last ticket
  int tile = 0;             // among those of the routed experts, or of the shared one
  int row_block = 0;
};

// Down alternates with gate and up, so that the one's stores overlap the other's arithmetic. An item of down comes
// after all that it reads, so the earliest unfinished ticket never waits, however few blocks are resident.
LOCKSTEP_HOST_DEVICE constexpr Ticket read_ticket(const GroupedPlan& plan, int routed_tiles, int number) {
  const int lag = routed_tiles < plan.lag_tiles ? routed_tiles : plan.lag_tiles;
  const int ups = plan.cuts[kRoutedUp].row_blocks;
  const int downs = plan.cuts[kRoutedDown].row_blocks;
  const int shared_ups = plan.cuts[kSharedUp].row_blocks;
  const int shared_downs = plan.cuts[kSharedDown].row_blocks;
  if (number < plan.shared_tiles * shared_ups) return {kSharedUp, number / shared_ups, number % shared_ups};
  number -= plan.shared_tiles * shared_ups;
  if (number < lag * ups) return {kRoutedUp, number / ups, number % ups};
  number -= lag * ups;
  if (number < plan.shared_tiles * shared_downs) return {kSharedDown, number / shared_downs, number % shared_downs};
  number -= plan.shared_tiles * shared_downs;
  if (const int tile = number / (ups + downs); tile < routed_tiles - lag) {
    const int block = number % (ups + downs);
    return block < ups ? Ticket{kRoutedUp, lag + tile, block} : Ticket{kRoutedDown, tile, block - ups};
  }
  number -= (routed_tiles - lag) * (ups + downs);
  return number < lag * downs ? Ticket{kRoutedDown, routed_tiles - lag + number / downs, number % downs} : Ticket{};
}

// Without a shared expert, its layout has no rows. The GPU must have wgmma.
GroupedPlan plan_grouped_experts(const ExpertShape& shape, const ExpertLayout& routed, const ExpertLayout& shared,
                                 int tokens, const GpuFeatures& features);

}  // namespace lockstep::cuda
