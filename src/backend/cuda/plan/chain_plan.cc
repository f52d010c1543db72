#include "backend/cuda/plan/chain_plan.h"

#include <algorithm>
#include <limits>

#include "backend/cuda/plan/tuning.h"
#include "base/integers.h"

namespace lockstep::cuda {

ChainMemory plan_chain_memory(int tokens, const Machine& machine) {
  ChainMemory memory{.chunk_bytes = (tokens == 1 ? 8192 : 16384) + kNarrowTokens * kChunkRowPadding,
                     .in_flight_bytes = tuning("FLIGHT_KB", 48) << 10,
                     .prefetch_bytes = tuning("PREFETCH_KB", 0) << 10};
  // More than half, so that two blocks of a chain never share a multiprocessor while another stands idle.
  const int beside_mixer = machine.shared_bytes - (tuning("MIXER_KB", kMixerSharedBytes >> 10) << 10) - 2 * kReservedBytesPerBlock;
  const int budget = beside_mixer > machine.shared_bytes / 2 ? beside_mixer : machine.shared_bytes;
  memory.ring_bytes = (budget - memory.ring_offset()) / 128 * 128;
  return memory;
}

LinkPlan plan_link(const ProductShape& shape, int tokens, const Machine& machine) {
  LinkPlan plan{.stage_slabs = narrow_stage_slabs(shape.packing)};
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
  plan.steps = ceil_div(shape.slabs / shape.segments, plan.stage_slabs);
  plan.stage_bytes = plan.block_row_tiles * shape.segments * plan.stage_slabs * slab_bytes(shape.packing);
  const int token_bytes = plan_chain_memory(tokens, machine).chunk_bytes / tokens - kChunkRowPadding;
  plan.chunk_steps = std::min(plan.steps, token_bytes / (shape.segments * plan.stage_slabs * kSlabCols * 2));
  return plan;
}

}  // namespace lockstep::cuda
