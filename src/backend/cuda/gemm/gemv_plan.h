// The plan of the persistent fused GEMV, which gemv_block.cuh describes. A stage is what one TMA request brings into
// one slot of the ring. A chunk is the columns of the inputs that a block holds in shared memory at a time.
#pragma once

#include "backend/cuda/gemm/plan.h"

namespace lockstep::cuda {

inline constexpr int kMaxGemvMatrices = 6;
inline constexpr int kGemvScaleWarps = 3;
inline constexpr int kGemvThreads = 32 * (kMmaWarps + kGemvScaleWarps + 1);

// Shared memory is [barriers and token scales | split-K part sums | two chunks of inputs | ring of weights].
inline constexpr int kGemvHeaderBytes = 384;
inline constexpr int kGemvSumBytes = kMmaWarps * kTileRows * kGemvTokens * 4;
// Keeps the tokens of a chunk in different banks.
inline constexpr int kChunkRowPadding = 16;

struct GemvMemory {
  int chunk_bytes = 0;
  int slot_bytes = 0;
  int slots = 0;
  int ring_offset = 0;
  int shared_bytes = 0;
};

// A work item is `block_row_tiles` row tiles, with a warp for each of their split-K parts.
struct GemvPlan {
  int block_row_tiles = 0;
  int items = 0;
  int steps = 0;  // stages in an item
  int stage_bytes = 0;
  int chunk_steps = 0;
  // The most stages requested at once. More than memory needs to stay busy would only delay the loads of inputs.
  int in_flight = 0;
  int stage_blocks = 0;  // of native FP8; otherwise 0
  int token_bits = 0;    // for native FP8: chunks have room for 2^token_bits tokens

  // These follow from the others, and spare the kernel the arithmetic.
  int step_units = 0;  // of 8 bytes, in one warp's share of a stage
  int chunk_columns = 0;
  int chunk_row_bytes = 0;
  int idle_warps = 0;
  int warp_to_tile = 0;  // ceil(256 / k_parts), so that warp * this >> 8 is warp / k_parts
};

GemvMemory plan_gemv_memory(int tokens, int largest_stage_bytes, bool has_native_fp8, const GpuFeatures& features);
GemvPlan plan_gemv(const GemmShape& shape, int tokens, const GpuFeatures& features);

}  // namespace lockstep::cuda
