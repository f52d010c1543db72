#include "backend/cuda/gemm/native/plan.h"

#include <algorithm>
#include <array>
#include <limits>

#include "base/integers.h"

namespace lockstep::cuda {
namespace {

// Barriers, padded to keep the weights aligned.
constexpr int kSmallEpilogueBytes = 1024;

ProductPlan fp8_plan(const ProductShape& shape, int tokens, int tile_tokens, int row_tiles, int staged_bytes,
                     const Machine& machine) {
  ProductPlan plan{.kernel = ProductKernel::kWide, .tile_tokens = tile_tokens, .block_row_tiles = row_tiles};
  const bool small = tile_tokens <= kWideSmallTokens;
  plan.store_tokens = tile_tokens;
  plan.token_tiles = ceil_div(tokens, tile_tokens);
  plan.row_blocks = ceil_div(shape.row_tiles, row_tiles);
  plan.items = plan.token_tiles * plan.row_blocks;
  plan.blocks = std::min(plan.items, machine.sms * (small ? 2 : 1));
  plan.threads = small ? 320 : 384;
  plan.epilogue_bytes = small ? kSmallEpilogueBytes : tile_tokens * kWideRowTiles * kSlabRows * staged_bytes;
  plan.input_stage_bytes = fp8_stage_blocks(tile_tokens) * tile_tokens * kFp8BlockCols;
  plan.weight_stage_bytes = fp8_stage_blocks(tile_tokens) * row_tiles * kFp8BlockBytes;
  plan.stage_transfer_bytes = plan.input_stage_bytes + plan.weight_stage_bytes;
  const int overread = (round_up(row_tiles, 4) - row_tiles) * kFp8BlockBytes;
  const int fixed = plan.epilogue_bytes + overread + kTokenScaleBytes + kBarrierBytes;
  // Given room, the next product would put two blocks on some multiprocessors and none on others.
  const int budget =
      plan.blocks > machine.sms ? (machine.shared_bytes - kReservedBytesPerBlock) / 2 : machine.shared_bytes;
  plan.stages = std::min(kMaxStages, (budget - fixed) / plan.stage_transfer_bytes);
  plan.shared_bytes = fixed + plan.stages * plan.stage_transfer_bytes;
  return plan;
}

// In cycles, roughly. A block of columns waits for the tensor cores, for L2 or for memory.
int64_t fp8_cost(const ProductShape& shape, const ProductPlan& plan, const Machine& machine) {
  constexpr int kTileOverhead = 1500;
  constexpr int kCacheBytesPerCycle = 45;
  constexpr int kMemoryBytesPerCycle = 16;
  const int weight_bytes = plan.block_row_tiles * kFp8BlockBytes;
  const int tensor = 2 * std::max(plan.tile_tokens, 36) * ceil_div(plan.block_row_tiles, 4) + 100;
  const int cache = (weight_bytes + plan.tile_tokens * kFp8BlockCols) / kCacheBytesPerCycle;
  const int memory = weight_bytes / (kMemoryBytesPerCycle * plan.token_tiles);
  const int64_t item = int64_t{shape.slabs / 2} * std::max({tensor, cache, memory}) + kTileOverhead;
  return ceil_div(plan.items, machine.sms) * item;
}

}  // namespace

ProductPlan plan_fp8_product(const ProductShape& shape, int tokens, Finish finish, bool can_stage,
                             const Machine& machine) {
  const int output_bytes = finish == Finish::kGated ? 1 : 2;
  ProductPlan best;
  int64_t best_cost = std::numeric_limits<int64_t>::max();
  for (const int tile_tokens : std::array{16, 32, 64, 128, 256}) {
    for (int row_tiles = tile_tokens > kWideSmallTokens ? kWideRowTiles : 1; row_tiles <= kWideRowTiles; ++row_tiles) {
      const ProductPlan plan = fp8_plan(shape, tokens, tile_tokens, row_tiles, can_stage ? output_bytes : 0, machine);
      const int64_t cost = fp8_cost(shape, plan, machine);
      if (cost < best_cost) {
        best = plan;
        best_cost = cost;
      }
    }
  }
  return best;
}

ProductPlan plan_block_scaled_product(const ProductShape& shape, int tokens) {
  ProductPlan plan{.tile_tokens = tokens <= 8 ? 8 : kBlockScaledTokens,
                   .block_row_tiles = kMaxSegments / shape.segments};
  plan.token_tiles = ceil_div(tokens, plan.tile_tokens);
  plan.row_blocks = ceil_div(shape.row_tiles, plan.block_row_tiles);
  plan.items = plan.token_tiles * plan.row_blocks;
  plan.blocks = plan.items;
  plan.threads = 32 * plan.block_row_tiles * shape.segments;
  plan.shared_bytes = shape.segments > 1 ? plan.threads / 32 * kSlabRows * plan.tile_tokens * 4 : 0;
  return plan;
}

}  // namespace lockstep::cuda
