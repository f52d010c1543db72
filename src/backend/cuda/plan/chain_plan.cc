#include "backend/cuda/plan/chain_plan.h"

#include <algorithm>
#include <limits>

#include "base/integers.h"

namespace lockstep::cuda {
namespace {

constexpr int kInFlightBytes = 26 << 10;

int chunk_bytes(int tokens) { return (tokens == 1 ? 8192 : 16384) + kNarrowTokens * kChunkRowPadding; }

}  // namespace

ChainMemory plan_chain_memory(int tokens, int largest_stage_bytes, const Machine& machine) {
  ChainMemory memory{.chunk_bytes = chunk_bytes(tokens), .slot_bytes = round_up(largest_stage_bytes, 128)};
  // More than half, so that two blocks of a chain never share a multiprocessor while another stands idle.
  const int beside_mixer = machine.shared_bytes - kMixerSharedBytes - 2 * kReservedBytesPerBlock;
  const int budget = beside_mixer > machine.shared_bytes / 2 ? beside_mixer : machine.shared_bytes;
  memory.slots = std::min(kMaxStages, (budget - memory.ring_offset()) / memory.slot_bytes);
  memory.in_flight = std::min(memory.slots, ceil_div(kInFlightBytes, memory.slot_bytes));
  if (memory.shared_bytes() <= machine.shared_bytes / 2) {
    memory.slot_bytes = (budget - memory.ring_offset()) / memory.slots / 128 * 128;
  }
  return memory;
}

LinkPlan plan_link(const ProductShape& shape, int tokens, const Machine& machine) {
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

}  // namespace lockstep::cuda
