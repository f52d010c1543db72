#include "backend/cuda/gemm/gemv_plan.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <optional>
#include <utility>

#include "backend/cuda/gemm/native/plan.h"
#include "base/integers.h"

namespace lockstep::cuda {
namespace {

constexpr int kInFlightBytes = 40 << 10;
// A matrix of many rounds, such as the head, has few pauses that a longer queue could prolong.
constexpr int kLongInFlightBytes = 56 << 10;
// What a whole input must leave the weights.
constexpr int kLeastSlots = 4;
constexpr int kFp8ChunkBytes = 16 << 10;
constexpr int kTmaAlignment = 128;
constexpr int kSwizzleBytes = 1024;
// Trading sums costs a trip through L2. With several tokens, it pays when it saves a block so many rows of inputs.
constexpr int kLeastTradedRows = 4;

int fp8_chunk_bytes(int tokens) { return tokens == 1 ? kFp8ChunkBytes : 2 * kFp8ChunkBytes; }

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
  plan.stage_tiles = stage_tiles;
  plan.input_rows = tokens > kTokenTile ? kGemvTokens : tokens;
  plan.input_stage_bytes = plan.block_parts * stage_tiles * plan.input_rows * 2 * kTileCols;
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
  // A chunk must end on a multiple of 32 blocks, where the kernel reloads scales.
  const int stage_columns = plan.stage_blocks * kFp8BlockCols;
  plan.chunk_steps = std::min(plan.steps, (fp8_chunk_bytes(tokens) >> plan.token_bits) / stage_columns);
  plan.chunk_columns = plan.chunk_steps * stage_columns;
  plan.idle_warps = kMmaWarps - round_up(plan.block_row_tiles, 4);
  return plan;
}

int shared_budget(const GpuFeatures& features) {
  if (!features.has(kDependentLaunch)) return features.shared_bytes;
  const int beside_mixer = features.shared_bytes - kMixerSharedBytes - 2 * kReservedBytesPerBlock;
  return beside_mixer > features.shared_bytes / 2 ? beside_mixer : features.shared_bytes;
}

GemvMemory plan_memory(std::span<const GemvPlan> matrices, int tokens, const GpuFeatures& features) {
  const bool has_native = std::ranges::any_of(matrices, &GemvPlan::is_native);
  const int alignment = has_native ? kSwizzleBytes : kTmaAlignment;
  GemvMemory memory{.inputs_offset = kGemvHeaderBytes + ceil_div(tokens, kTokenTile) * kGemvSumBytes};
  for (const GemvPlan& plan : matrices) {
    memory.slot_bytes = std::max(memory.slot_bytes, round_up(plan.stage_bytes, alignment));
    memory.input_slot_bytes = std::max(memory.input_slot_bytes, round_up(plan.input_stage_bytes, kSwizzleBytes));
  }
  // The wgmma of the last columns reads a whole token tile.
  const int chunk_bytes = has_native ? fp8_chunk_bytes(tokens) + 16 * kTokenTile : 0;
  for (memory.slots = kMaxStages;; --memory.slots) {
    const int input_bytes = std::max(chunk_bytes, memory.slots * memory.input_slot_bytes);
    memory.ring_offset = round_up(memory.inputs_offset + input_bytes, alignment);
    const int needed = memory.ring_offset + memory.slots * memory.slot_bytes + (has_native ? kFp8OverreadBytes : 0);
    memory.shared_bytes = needed;
    if (needed <= shared_budget(features) || memory.slots == 1) return memory;
  }
}

// Gives each codebook as many copies as `room` holds, and at least one. Returns the bytes of the largest.
int plan_codebooks(std::span<const GemmShape> shapes, int room, std::span<GemvPlan> matrices) {
  int largest = 0;
  for (size_t index = 0; index < shapes.size(); ++index) {
    const auto [entries, entry_bytes] = codebook_shape(shapes[index].packing);
    if (entries == 0) continue;
    // With more copies than these, a lookup gains less than the ring loses.
    const int useful_bytes = entry_bytes == 4 ? 32 << 10 : 64 << 10;
    const auto fitting = static_cast<unsigned>(std::clamp(room, 0, useful_bytes) / entries);
    matrices[index].codebook_stride = std::clamp<int>(std::bit_floor(fitting), entry_bytes, kBankRowBytes);
    largest = std::max(largest, entries * matrices[index].codebook_stride);
  }
  return largest;
}

// Empty unless the kernel for few tokens can run all the matrices. It has no zeros for a part that ends in half a
// stage.
std::optional<FusedGemvPlan> plan_for_few(std::span<const GemmShape> shapes, int tokens, const GpuFeatures& features) {
  FusedGemvPlan fused{.keeps_inputs = true, .memory = {.inputs_offset = few_header_bytes(tokens)}};
  GemvMemory& memory = fused.memory;
  int input_bytes = 0;
  for (const GemmShape& shape : shapes) {
    const int part_tiles = shape.k_tiles / shape.k_parts;
    if (shape.packing == Packing::kNativeFp8 || part_tiles % mma_stage_tiles(shape.packing) != 0) return {};
    GemvPlan& plan = fused.matrices.emplace_back(plan_expanded_gemv(shape, tokens, 0, features));
    plan.input_row_bytes = 2 * shape.k_tiles * kTileCols + (tokens > 1 ? 16 : 0);
    input_bytes = std::max(input_bytes, tokens * plan.input_row_bytes);
    memory.slot_bytes = std::max(memory.slot_bytes, round_up(plan.stage_bytes, kTmaAlignment));
  }
  memory.codebook_offset = round_up(memory.inputs_offset + input_bytes, kTmaAlignment);
  const int room = shared_budget(features) - memory.codebook_offset - kLeastSlots * memory.slot_bytes;
  memory.ring_offset = memory.codebook_offset + plan_codebooks(shapes, room, fused.matrices);
  memory.slots = std::min(kMaxStages, (shared_budget(features) - memory.ring_offset) / memory.slot_bytes);
  memory.shared_bytes = memory.ring_offset + memory.slots * memory.slot_bytes;
  if (memory.slots < kLeastSlots) return {};
  return fused;
}

FusedGemvPlan plan_for_many(std::span<const GemmShape> shapes, int tokens, int resident_blocks,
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
  return fused;
}

}  // namespace

FusedGemvPlan plan_fused_gemv(std::span<const GemmShape> shapes, int tokens, int resident_blocks,
                              const GpuFeatures& features) {
  std::optional<FusedGemvPlan> few = tokens <= kFewTokens ? plan_for_few(shapes, tokens, features) : std::nullopt;
  FusedGemvPlan fused = few ? std::move(*few) : plan_for_many(shapes, tokens, resident_blocks, features);
  for (GemvPlan& plan : fused.matrices) {
    const int bytes = plan.items > 4 * features.sms ? kLongInFlightBytes : kInFlightBytes;
    plan.in_flight = std::min(ceil_div(bytes, plan.stage_bytes), fused.memory.slots);
  }
  return fused;
}

}  // namespace lockstep::cuda
