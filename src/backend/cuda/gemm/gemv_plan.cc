#include "backend/cuda/gemm/gemv_plan.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "backend/cuda/gemm/native/plan.h"
#include "base/integers.h"

namespace lockstep::cuda {
namespace {

constexpr int kInFlightBytes = 40 << 10;
constexpr int kLeastInputBytes = 16 << 10;
// Enough chunks to cover a trip to L2.
constexpr int kUsualChunks = 4;
// A larger first chunk would delay the start.
constexpr int kUsualChunkBytes = 13 << 10;
// The longest row of a TMA box.
constexpr int kMostChunkRowBytes = 2048;
constexpr int kTmaAlignment = 128;
// Trading sums costs a trip through L2. With several tokens, it pays when it saves a block so many rows of inputs.
constexpr int kLeastTradedRows = 4;

int chunk_row_padding(int tokens) { return tokens > 1 ? 16 : 0; }
int step_columns(const GemmShape& shape) { return mma_stage_tiles(shape.packing) * kTileCols; }
int fp8_chunk_bytes(int tokens) { return tokens == 1 ? kLeastInputBytes : 2 * kLeastInputBytes; }

void set_chunks(GemvPlan& plan, const GemmShape& shape, int tokens, int chunk_steps) {
  plan.chunk_steps = chunk_steps;
  plan.chunks = ceil_div(plan.steps, chunk_steps);
  plan.chunk_columns = chunk_steps * step_columns(shape);
  plan.chunk_row_bytes = 2 * plan.chunk_columns + chunk_row_padding(tokens);
  plan.chunk_bytes = plan.block_parts * tokens * plan.chunk_row_bytes;
  plan.chunk_slot_bytes = round_up(plan.chunk_bytes, kTmaAlignment);
}

// Its chunks are the smallest that there can be.
GemvPlan plan_expanded_gemv(const GemmShape& shape, int tokens, int resident_blocks, const GpuFeatures& features) {
  const int stage_tiles = mma_stage_tiles(shape.packing);
  GemvPlan plan;
  int least_cost = std::numeric_limits<int>::max();
  for (int row_tiles = 1; row_tiles * shape.k_parts <= kMmaWarps; ++row_tiles) {
    // The busiest of an SM's four schedulers sets the pace, and one warp alone is bound by latency.
    const int rounds = ceil_div(ceil_div(shape.row_tiles, row_tiles), features.sms);
    const int cost = rounds * (std::max(round_up(row_tiles * shape.k_parts, 4), 8) + 1);
    if (cost < least_cost) {
      least_cost = cost;
      plan.block_row_tiles = row_tiles;
    }
  }
  plan.items = ceil_div(shape.row_tiles, plan.block_row_tiles);
  // Blocks that trade wait for one another, so none may have a second item.
  const int pooled_items = round_up(plan.items, shape.k_parts);
  if (tokens > 1 && tokens * (shape.k_parts - 1) >= kLeastTradedRows && pooled_items <= resident_blocks) {
    plan.traders = shape.k_parts;
    plan.items = pooled_items;
  }
  plan.block_parts = shape.k_parts / plan.traders;
  plan.steps = ceil_div(shape.k_tiles / shape.k_parts, stage_tiles);
  plan.stage_bytes = plan.block_row_tiles * shape.k_parts * stage_tiles * weight_tile_bytes(shape.packing);
  plan.step_units = stage_tiles * weight_tile_bytes(shape.packing) / 8;
  plan.idle_warps = kMmaWarps - plan.block_row_tiles * shape.k_parts;
  plan.warp_to_tile = ceil_div(256, shape.k_parts);
  set_chunks(plan, shape, tokens, 1);
  return plan;
}

void widen_chunks(GemvPlan& plan, const GemmShape& shape, int tokens, int input_bytes) {
  const int chunk_bytes = std::min(kUsualChunkBytes, input_bytes / kUsualChunks);
  const int row_bytes = std::min(kMostChunkRowBytes, chunk_bytes / (plan.block_parts * tokens));
  const int steps = (row_bytes - chunk_row_padding(tokens)) / (2 * step_columns(shape));
  set_chunks(plan, shape, tokens, std::clamp(steps, 1, plan.steps));
  plan.chunk_slots = std::min(kMaxChunks, input_bytes / plan.chunk_slot_bytes);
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
  // A chunk must end on a multiple of 32 blocks, where the kernel reloads scales.
  const int stage_columns = plan.stage_blocks * kFp8BlockCols;
  plan.chunk_steps = std::min(plan.steps, (fp8_chunk_bytes(tokens) >> plan.token_bits) / stage_columns);
  plan.chunk_columns = plan.chunk_steps * stage_columns;
  plan.idle_warps = kMmaWarps - round_up(plan.block_row_tiles, 4);
  return plan;
}

GemvMemory plan_memory(std::span<const GemvPlan> matrices, int tokens, const GpuFeatures& features) {
  const bool has_native = std::ranges::any_of(matrices, &GemvPlan::is_native);
  const int alignment = has_native ? 1024 : kTmaAlignment;
  GemvMemory memory{.inputs_offset = kGemvHeaderBytes + ceil_div(tokens, kTokenTile) * kGemvSumBytes};
  // The wgmma of the last columns reads a whole token tile.
  int least_inputs = has_native ? fp8_chunk_bytes(tokens) + 16 * kTokenTile : kLeastInputBytes;
  int wanted_inputs = 0;
  for (const GemvPlan& plan : matrices) {
    memory.slot_bytes = std::max(memory.slot_bytes, round_up(plan.stage_bytes, alignment));
    least_inputs = std::max(least_inputs, plan.chunk_slot_bytes);
    const int two_steps = std::min(2 * plan.chunk_slot_bytes, kUsualChunkBytes);
    wanted_inputs = std::max(wanted_inputs, kUsualChunks * std::max(plan.chunk_slot_bytes, two_steps));
  }
  const int beside_mixer = features.shared_bytes - kMixerSharedBytes - 2 * kReservedBytesPerBlock;
  const int budget = beside_mixer > features.shared_bytes / 2 ? beside_mixer : features.shared_bytes;
  const int overread = has_native ? kFp8OverreadBytes : 0;
  // Inputs may not leave the weights fewer than four slots.
  const int spare = budget - overread - memory.inputs_offset - 4 * memory.slot_bytes - alignment;
  memory.ring_offset =
      round_up(memory.inputs_offset + std::max(least_inputs, std::min(wanted_inputs, spare)), alignment);
  const int fixed = memory.ring_offset + overread;
  memory.slots = std::min(kMaxStages, (budget - fixed) / memory.slot_bytes);
  // More than half, so that two blocks of a fused GEMV never share an SM while another stands idle.
  memory.shared_bytes = std::max(fixed + memory.slots * memory.slot_bytes, features.shared_bytes / 2 + 1);
  return memory;
}

}  // namespace

FusedGemvPlan plan_fused_gemv(std::span<const GemmShape> shapes, int tokens, int resident_blocks,
                              const GpuFeatures& features) {
  FusedGemvPlan fused;
  // The kernel for native FP8 has no registers to spare for trading.
  if (std::ranges::count(shapes, Packing::kNativeFp8, &GemmShape::packing) > 0) resident_blocks = 0;
  for (const GemmShape& shape : shapes) {
    fused.matrices.push_back(shape.packing == Packing::kNativeFp8
                                 ? plan_fp8_gemv(shape, tokens, features)
                                 : plan_expanded_gemv(shape, tokens, resident_blocks, features));
  }
  fused.memory = plan_memory(fused.matrices, tokens, features);
  for (size_t index = 0; index < shapes.size(); ++index) {
    GemvPlan& plan = fused.matrices[index];
    plan.in_flight = std::min(ceil_div(kInFlightBytes, plan.stage_bytes), fused.memory.slots);
    if (plan.is_native()) continue;
    widen_chunks(plan, shapes[index], tokens, fused.memory.ring_offset - fused.memory.inputs_offset);
  }
  return fused;
}

}  // namespace lockstep::cuda
