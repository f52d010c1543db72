// The plan of the mma.sync GEMM, which GPUs without wgmma use for more tokens than the fused GEMV takes.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

#include "backend/cuda/gemm/plan.h"

namespace lockstep::cuda {

// A stage of the ring is one k-slice: a weight tile of each row tile, and so many bytes of each token's inputs.
inline constexpr int kMmaSliceBytes = 2 * kTileCols;

// What a block multiplies at a time. Each warp takes some row tiles, and all the tokens.
struct MmaTile {
  int warp_row_tiles = 0;
  int tokens = 0;
  int warps = 0;
  int most_blocks = 1;  // on an SM, which sets a thread's registers

  constexpr int row_tiles() const { return warp_row_tiles * warps; }
  constexpr int stage_bytes(Packing packing) const {
    return tokens * kMmaSliceBytes + row_tiles() * weight_tile_bytes(packing);
  }
  // A wait for cp.async takes a constant, so every GPU gets the rings that fit the smallest.
  constexpr int blocks(Packing packing) const {
    return std::min(most_blocks, kLeastSmBytes / (2 * stage_bytes(packing) + kReservedBytesPerBlock));
  }
  constexpr int stages(Packing packing) const {
    return std::min((kLeastSmBytes / blocks(packing) - kReservedBytesPerBlock) / stage_bytes(packing), 6);
  }

  static constexpr int kLeastSmBytes = kLeastSharedBytes + kReservedBytesPerBlock;
};

// Those that have a kernel, from the fewest tokens to the most.
inline constexpr auto kMmaTiles = std::to_array<MmaTile>({{1, 32, 4, 4}, {2, 64, 4, 3}, {2, 128, 8, 1}});

// A work item is a tile, or one split-K part of it. Items go through all rows for one band of tokens after another, so
// that a band's inputs stay in L2.
struct MmaPlan {
  int tile = 0;    // in kMmaTiles
  int splits = 1;  // work items for each tile: 1, or k_parts with Epilogue::kPartials
  int row_blocks = 0;
  int token_tiles = 0;  // 0 in a grouped GEMM, which learns them on the GPU
  int band_tiles = 0;
  int blocks = 0;
  int threads = 0;
  int stages = 0;
  int stage_bytes = 0;
  int weight_tile_bytes = 0;
  int64_t cycles = 0;  // roughly, with the kernel that adds the splits
};

struct MmaItemPlace {
  int token_tile = 0;
  int row_block = 0;
  int split = 0;
};

// Neighbouring items have the same weights, so that those come from memory once.
LOCKSTEP_HOST_DEVICE constexpr MmaItemPlace place_of_item(const MmaPlan& plan, int index) {
  const int band_items = plan.band_tiles * plan.row_blocks * plan.splits;
  const int first_tile = index / band_items * plan.band_tiles;
  const int left = plan.token_tiles - first_tile;
  const int tiles = left < plan.band_tiles ? left : plan.band_tiles;
  const int row_item = index % band_items / tiles;
  return {first_tile + index % band_items % tiles, row_item / plan.splits, row_item % plan.splits};
}

// Every way to run it, each of which gives the same bits. `epilogue` is kAddToResidual if an RMSNorm takes the result.
std::vector<MmaPlan> mma_plans(const GemmShape& shape, int tokens, Epilogue epilogue, const GpuFeatures& features);
// The quickest of those.
MmaPlan plan_mma(const GemmShape& shape, int tokens, Epilogue epilogue, const GpuFeatures& features);

// The tile for an MoE layer whose experts have so many tokens on average.
int grouped_mma_tile(int expert_tokens);
// `shape` is one expert's, and has one split-K part.
MmaPlan plan_grouped_mma(const GemmShape& shape, int tile, const GpuFeatures& features);

}  // namespace lockstep::cuda
