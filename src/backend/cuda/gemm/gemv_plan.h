// The plan of the persistent fused GEMV, which gemv_block.cuh describes. A stage is what one TMA request brings into
// one slot of the ring of weights. Its columns of the inputs come in the same slot of a second ring.
#pragma once

#include <span>
#include <vector>

#include "backend/cuda/gemm/plan.h"

namespace lockstep::cuda {

inline constexpr int kMaxGemvMatrices = 6;
inline constexpr int kGemvScaleWarps = 2;
inline constexpr int kMmaThreads = 32 * kMmaWarps;
inline constexpr int kGemvThreads = 32 * (kMmaWarps + kGemvScaleWarps + 2);
// Without TMA, a warp on each scheduler copies weights. The other three follow the usual warps of the block.
inline constexpr int kCopyingWarps = 4;
inline int gemv_threads(const GpuFeatures& features) {
  return kGemvThreads + (features.has(kTma) ? 0 : 32 * (kCopyingWarps - 1));
}
// Half of an SM's registers, so that a block of attention, the delta rule or MoE fits beside this one.
inline constexpr int kGemvRegisters = 64;
// The tokens of one mma.sync.
inline constexpr int kTokenTile = 8;

inline constexpr int kGemvHeaderBytes = 3072;
// Of each token tile.
inline constexpr int kGemvSumBytes = kMmaWarps * kTileRows * kTokenTile * 4;

// The kernel for few tokens keeps a whole input in shared memory, behind its barriers and sums.
inline constexpr int kFewTokens = 4;
// The longest row that one matrix hands over to the next.
inline constexpr int kHandedBytes = 64 << 10;
LOCKSTEP_HOST_DEVICE constexpr int few_header_bytes(int tokens) { return tokens == 1 ? 2048 : 6656; }

// That kernel also keeps the codebook of the matrix in hand. gemv_codebook.cuh describes the two kinds of entry.
struct CodebookShape {
  int entries = 0;
  int entry_bytes = 0;
};

constexpr CodebookShape codebook_shape(Packing packing) {
  using enum Packing;
  if (packing == kIQ2_XXS || packing == kIQ2_XS) return {packing == kIQ2_XXS ? 256 : 512, 16};
  if (packing == kIQ3_XXS || packing == kIQ3_S) return {packing == kIQ3_XXS ? 256 : 512, 4};
  if (packing == kIQ2_S) return {1024, 4};
  if (packing == kIQ1_S || packing == kIQ1_M) return {2048, 4};
  return {};
}

// One word of each bank of shared memory.
inline constexpr int kBankRowBytes = 128;

// Shared memory is [barriers, scales and biases | split-K part sums | ring of inputs | codebook | ring of weights].
struct GemvMemory {
  int inputs_offset = 0;
  int codebook_offset = 0;
  int ring_offset = 0;
  int slot_bytes = 0;
  int slots = 0;
  int shared_bytes = 0;
  int input_slot_bytes = 0;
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

  // Native FP8 quantises its inputs a chunk at a time, with room for 2^token_bits tokens.
  int token_bits = 0;
  int chunk_steps = 0;
  int chunk_columns = 0;

  // For expanded weights a stage's inputs are [split-K part][weight tile][token][64 columns], under the 128-byte
  // swizzle. Rows that were padded instead would straddle lines of L2, which costs a tenth of the speed.
  int input_rows = 0;  // the tokens, or two whole token tiles
  // The kernel for few tokens has [token][all columns], with rows padded against bank conflicts.
  int input_row_bytes = 0;
  int codebook_stride = 0;  // the bytes of all copies of an entry, a power of two

  // These follow from the others, and spare the kernel the arithmetic.
  int step_units = 0;  // of 8 bytes, in one warp's share of a stage
  int stage_tiles = 0;
  int input_stage_bytes = 0;
  int block_parts = 0;  // that one block multiplies
  int idle_warps = 0;
  int warp_to_tile = 0;  // ceil(256 / k_parts), so that warp * this >> 8 is warp / k_parts

  LOCKSTEP_HOST_DEVICE bool is_native() const { return stage_blocks > 0; }
};

// The buffer through which one block receives the sums of one matrix.
inline constexpr int kTradeBytes = kGemvTokens / kTokenTile * kGemvSumBytes;

struct FusedGemvPlan {
  bool keeps_inputs = false;  // whether the kernel for few tokens runs it
  GemvMemory memory;
  std::vector<GemvPlan> matrices;
};

FusedGemvPlan plan_fused_gemv(std::span<const GemmShape> shapes, int tokens, int resident_blocks,
                              const GpuFeatures& features);

}  // namespace lockstep::cuda
