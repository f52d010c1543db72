// The plan of the persistent fused GEMV, which gemv_block.cuh describes. A stage is what one TMA request brings into
// one slot of the ring of weights. A chunk is the same for the inputs: the columns of one step or of several.
#pragma once

#include <span>
#include <vector>

#include "backend/cuda/gemm/plan.h"

namespace lockstep::cuda {

inline constexpr int kMaxGemvMatrices = 6;
inline constexpr int kGemvScaleWarps = 2;
inline constexpr int kGemvThreads = 32 * (kMmaWarps + kGemvScaleWarps + 2);
// The tokens of one mma.sync.
inline constexpr int kTokenTile = 8;
inline constexpr int kMaxChunks = 8;

inline constexpr int kGemvHeaderBytes = 2816;
// Of each token tile.
inline constexpr int kGemvSumBytes = kMmaWarps * kTileRows * kTokenTile * 4;

// Shared memory is [barriers, scales and biases | split-K part sums | ring of inputs | ring of weights].
struct GemvMemory {
  int inputs_offset = 0;
  int ring_offset = 0;
  int slot_bytes = 0;
  int slots = 0;
  int shared_bytes = 0;
};

// A work item is `block_row_tiles` row tiles, with a warp for each of their split-K parts. With several tokens a block
// would then read more inputs than weights. So `traders` blocks, one for each part, pool their items: each multiplies
// its own part of all those row tiles, and sends the sums to the block whose item they are.
struct GemvPlan {
  int traders = 1;  // or k_parts
  int block_row_tiles = 0;
  int items = 0;  // a multiple of `traders`, and with several no more than there are blocks
  int steps = 0;  // stages in an item
  int stage_bytes = 0;
  // The most stages requested at once. More than memory needs to stay busy would only delay the loads of inputs.
  int in_flight = 0;
  int stage_blocks = 0;  // of native FP8; otherwise 0
  int token_bits = 0;    // for native FP8: its one chunk has room for 2^token_bits tokens

  // For expanded weights a chunk is [split-K part][token][columns], with rows padded against bank conflicts.
  int chunk_steps = 0;
  int chunk_row_bytes = 0;
  int chunk_slots = 0;

  // These follow from the others, and spare the kernel the arithmetic.
  int step_units = 0;   // of 8 bytes, in one warp's share of a stage
  int chunks = 0;       // in an item
  int block_parts = 0;  // that one block multiplies
  int chunk_columns = 0;
  int chunk_bytes = 0;
  int chunk_slot_bytes = 0;
  int idle_warps = 0;
  int warp_to_tile = 0;  // ceil(256 / k_parts), so that warp * this >> 8 is warp / k_parts

  LOCKSTEP_HOST_DEVICE bool is_native() const { return stage_blocks > 0; }
};

// The buffer through which one block receives the sums of one matrix.
inline constexpr int kTradeBytes = kGemvTokens / kTokenTile * kGemvSumBytes;

struct FusedGemvPlan {
  GemvMemory memory;
  std::vector<GemvPlan> matrices;
};

FusedGemvPlan plan_fused_gemv(std::span<const GemmShape> shapes, int tokens, int resident_blocks,
                              const GpuFeatures& features);

}  // namespace lockstep::cuda
