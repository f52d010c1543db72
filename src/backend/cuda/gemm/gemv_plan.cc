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
int chunk_bytes(int tokens) { return chunk_input_bytes(tokens) + kNarrowTokens * kChunkRowPadding; }

LinkPlan plan_expanded_link(const ProductShape& shape, int tokens, const Machine& machine) {
  const int stage_slabs = narrow_stage_slabs(shape.packing);
  LinkPlan plan;
  int least_cost = std::numeric_limits<int>::max();
  for (int row_tiles = 1; row_tiles * shape.segments <= kNarrowWarps; ++row_tiles) {
    // A round with few warps is bound by latency and takes no less time than one with eight.
    const int rounds = ceil_div(ceil_div(shape.row_tiles, row_tiles), machine.sms);
    const int cost = rounds * std::max(row_tiles * shape.segments, 8) * 16 + row_tiles;
    if (cost < least_cost) {
      least_cost = cost;
      plan.block_row_tiles = row_tiles;
    }
  }
  plan.items = ceil_div(shape.row_tiles, plan.block_row_tiles);
  plan.steps = ceil_div(shape.slabs / shape.segments, stage_slabs);
  plan.stage_bytes = plan.block_row_tiles * shape.segments * stage_slabs * slab_bytes(shape.packing);
  const int token_bytes = chunk_bytes(tokens) / tokens - kChunkRowPadding;
  plan.chunk_steps = std::min(plan.steps, token_bytes / (shape.segments * stage_slabs * kSlabCols * 2));
  plan.step_units = stage_slabs * slab_bytes(shape.packing) / 8;
  plan.chunk_columns = plan.chunk_steps * stage_slabs * kSlabCols;
  plan.chunk_row_bytes = 2 * shape.segments * plan.chunk_columns + kChunkRowPadding;
  plan.idle_warps = kNarrowWarps - plan.block_row_tiles * shape.segments;
  plan.warp_to_tile = ceil_div(256, shape.segments);
  return plan;
}

LinkPlan plan_fp8_link(const ProductShape& shape, int tokens, const Machine& machine) {
  LinkPlan plan{.token_bits = static_cast<int>(std::bit_width(static_cast<unsigned>(tokens - 1))), .warp_to_tile = 256};
  int least_cost = std::numeric_limits<int>::max();
  for (int row_tiles = 1; row_tiles <= kWideRowTiles; ++row_tiles) {
    const int cost = ceil_div(ceil_div(shape.row_tiles, row_tiles), machine.sms) * (4 * row_tiles + 1);
    if (cost < least_cost) {
      least_cost = cost;
      plan.block_row_tiles = row_tiles;
    }
  }
  plan.items = ceil_div(shape.row_tiles, plan.block_row_tiles);
  plan.stage_blocks = std::min(4, kWideRowTiles / plan.block_row_tiles);
  plan.steps = ceil_div(shape.slabs / 2, plan.stage_blocks);
  plan.stage_bytes = plan.block_row_tiles * plan.stage_blocks * kFp8BlockBytes;
  // The two chunks serve as one, which must end with a run of 32 scales.
  const int stage_columns = plan.stage_blocks * kFp8BlockCols;
  plan.chunk_steps = std::min(plan.steps, (2 * chunk_input_bytes(tokens) >> plan.token_bits) / stage_columns);
  plan.chunk_columns = plan.chunk_steps * stage_columns;
  plan.idle_warps = kNarrowWarps - round_up(plan.block_row_tiles, 4);
  return plan;
}

}  // namespace

ChainMemory plan_chain_memory(int tokens, int largest_stage_bytes, bool has_native_fp8, const Machine& machine) {
  const int alignment = has_native_fp8 ? 1024 : 128;
  ChainMemory memory{.chunk_bytes = chunk_bytes(tokens), .slot_bytes = round_up(largest_stage_bytes, alignment)};
  memory.ring_offset = round_up(kChainHeaderBytes + kChainSumBytes + 2 * memory.chunk_bytes, alignment);
  const int fixed = memory.ring_offset + (has_native_fp8 ? kFp8OverreadBytes : 0);
  const int beside_mixer = machine.shared_bytes - kMixerSharedBytes - 2 * kReservedBytesPerBlock;
  const int budget = beside_mixer > machine.shared_bytes / 2 ? beside_mixer : machine.shared_bytes;
  memory.slots = std::min(kMaxStages, (budget - fixed) / memory.slot_bytes);
  // More than half, so that two blocks of a chain never share a multiprocessor while another stands idle.
  memory.shared_bytes = std::max(fixed + memory.slots * memory.slot_bytes, machine.shared_bytes / 2 + 1);
  return memory;
}

LinkPlan plan_link(const ProductShape& shape, int tokens, const Machine& machine) {
  LinkPlan plan = shape.packing == Packing::kNativeFp8 ? plan_fp8_link(shape, tokens, machine)
                                                       : plan_expanded_link(shape, tokens, machine);
  plan.in_flight = ceil_div(kInFlightBytes, plan.stage_bytes);
  return plan;
}

}  // namespace lockstep::cuda
