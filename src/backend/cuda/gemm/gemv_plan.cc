#include "backend/cuda/gemm/gemv_plan.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "backend/cuda/gemm/native/plan.h"
#include "base/integers.h"

namespace lockstep::cuda {
namespace {

constexpr int kInFlightBytes = 26 << 10;

int chunk_input_bytes(int tokens) { return tokens == 1 ? 8192 : 16384; }
int chunk_bytes(int tokens) { return chunk_input_bytes(tokens) + kGemvTokens * kChunkRowPadding; }

GemvPlan plan_expanded_gemv(const GemmShape& shape, int tokens, const GpuFeatures& features) {
  const int stage_tiles = mma_stage_tiles(shape.packing);
  GemvPlan plan;
  int least_cost = std::numeric_limits<int>::max();
  for (int row_tiles = 1; row_tiles * shape.k_parts <= kMmaWarps; ++row_tiles) {
    // A round with few warps is bound by latency and takes no less time than one with eight.
    const int rounds = ceil_div(ceil_div(shape.row_tiles, row_tiles), features.sms);
    const int cost = rounds * std::max(row_tiles * shape.k_parts, 8) * 16 + row_tiles;
    if (cost < least_cost) {
      least_cost = cost;
      plan.block_row_tiles = row_tiles;
    }
  }
  plan.items = ceil_div(shape.row_tiles, plan.block_row_tiles);
  plan.steps = ceil_div(shape.k_tiles / shape.k_parts, stage_tiles);
  plan.stage_bytes = plan.block_row_tiles * shape.k_parts * stage_tiles * weight_tile_bytes(shape.packing);
  const int token_bytes = chunk_bytes(tokens) / tokens - kChunkRowPadding;
  plan.chunk_steps = std::min(plan.steps, token_bytes / (shape.k_parts * stage_tiles * kTileCols * 2));
  plan.step_units = stage_tiles * weight_tile_bytes(shape.packing) / 8;
  plan.chunk_columns = plan.chunk_steps * stage_tiles * kTileCols;
  plan.chunk_row_bytes = 2 * shape.k_parts * plan.chunk_columns + kChunkRowPadding;
  plan.idle_warps = kMmaWarps - plan.block_row_tiles * shape.k_parts;
  plan.warp_to_tile = ceil_div(256, shape.k_parts);
  return plan;
}

GemvPlan plan_fp8_gemv(const GemmShape& shape, int tokens, const GpuFeatures& features) {
  GemvPlan plan{.token_bits = static_cast<int>(std::bit_width(static_cast<unsigned>(tokens - 1))), .warp_to_tile = 256};
  int least_cost = std::numeric_limits<int>::max();
  for (int row_tiles = 1; row_tiles <= kWgmmaRowTiles; ++row_tiles) {
    const int cost = ceil_div(ceil_div(shape.row_tiles, row_tiles), features.sms) * (4 * row_tiles + 1);
    if (cost < least_cost) {
      least_cost = cost;
      plan.block_row_tiles = row_tiles;
    }
  }
  plan.items = ceil_div(shape.row_tiles, plan.block_row_tiles);
  plan.stage_blocks = std::min(4, kWgmmaRowTiles / plan.block_row_tiles);
  plan.steps = ceil_div(shape.k_tiles / 2, plan.stage_blocks);
  plan.stage_bytes = plan.block_row_tiles * plan.stage_blocks * kFp8BlockBytes;
  // The two input buffers serve as one chunk. It must end on a multiple of 32 blocks, where the kernel reloads scales.
  const int stage_columns = plan.stage_blocks * kFp8BlockCols;
  plan.chunk_steps = std::min(plan.steps, (2 * chunk_input_bytes(tokens) >> plan.token_bits) / stage_columns);
  plan.chunk_columns = plan.chunk_steps * stage_columns;
  plan.idle_warps = kMmaWarps - round_up(plan.block_row_tiles, 4);
  return plan;
}

}  // namespace

GemvMemory plan_gemv_memory(int tokens, int largest_stage_bytes, bool has_native_fp8, const GpuFeatures& features) {
  const int alignment = has_native_fp8 ? 1024 : 128;
  GemvMemory memory{.chunk_bytes = chunk_bytes(tokens), .slot_bytes = round_up(largest_stage_bytes, alignment)};
  memory.ring_offset = round_up(kGemvHeaderBytes + kGemvSumBytes + 2 * memory.chunk_bytes, alignment);
  const int fixed = memory.ring_offset + (has_native_fp8 ? kFp8OverreadBytes : 0);
  const int beside_mixer = features.shared_bytes - kMixerSharedBytes - 2 * kReservedBytesPerBlock;
  const int budget = beside_mixer > features.shared_bytes / 2 ? beside_mixer : features.shared_bytes;
  memory.slots = std::min(kMaxStages, (budget - fixed) / memory.slot_bytes);
  // More than half, so that two blocks of a fused GEMV never share an SM while another stands idle.
  memory.shared_bytes = std::max(fixed + memory.slots * memory.slot_bytes, features.shared_bytes / 2 + 1);
  return memory;
}

GemvPlan plan_gemv(const GemmShape& shape, int tokens, const GpuFeatures& features) {
  GemvPlan plan = shape.packing == Packing::kNativeFp8 ? plan_fp8_gemv(shape, tokens, features)
                                                       : plan_expanded_gemv(shape, tokens, features);
  plan.in_flight = ceil_div(kInFlightBytes, plan.stage_bytes);
  return plan;
}

}  // namespace lockstep::cuda
