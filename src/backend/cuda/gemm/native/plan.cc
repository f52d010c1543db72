#include "backend/cuda/gemm/native/plan.h"

#include <algorithm>
#include <array>
#include <limits>

#include "base/integers.h"

namespace lockstep::cuda {
namespace {

// Barriers, padded to keep the weights aligned.
constexpr int kSmallEpilogueBytes = 1024;

GemmPlan fp8_plan(const GemmShape& shape, int tokens, int tile_tokens, int row_tiles, int staged_bytes,
                  const GpuFeatures& features) {
  GemmPlan plan{.kernel = GemmKernel::kWgmma, .tile_tokens = tile_tokens, .block_row_tiles = row_tiles};
  const bool small = tile_tokens <= kWgmmaSmallTokens;
  plan.store_tokens = tile_tokens;
  plan.token_tiles = ceil_div(tokens, tile_tokens);
  plan.row_blocks = ceil_div(shape.row_tiles, row_tiles);
  plan.items = plan.token_tiles * plan.row_blocks;
  plan.blocks = std::min(plan.items, features.sms * (small ? 2 : 1));
  plan.threads = small ? 320 : 384;
  plan.epilogue_bytes = small ? kSmallEpilogueBytes : tile_tokens * kWgmmaRowTiles * kTileRows * staged_bytes;
  plan.input_stage_bytes = fp8_stage_blocks(tile_tokens) * tile_tokens * kFp8BlockCols;
  plan.weight_stage_bytes = fp8_stage_blocks(tile_tokens) * row_tiles * kFp8BlockBytes;
  plan.stage_transfer_bytes = plan.input_stage_bytes + plan.weight_stage_bytes;
  const int overread = (round_up(row_tiles, 4) - row_tiles) * kFp8BlockBytes;
  const int fixed = plan.epilogue_bytes + overread + kTokenScaleBytes + kBarrierBytes;
  // With one block for each SM, take all shared memory. Otherwise the next GEMM would start two blocks on some SMs.
  const int budget =
      plan.blocks > features.sms ? (features.shared_bytes - kReservedBytesPerBlock) / 2 : features.shared_bytes;
  plan.stages = std::min(kMaxStages, (budget - fixed) / plan.stage_transfer_bytes);
  plan.shared_bytes = fixed + plan.stages * plan.stage_transfer_bytes;
  return plan;
}

// In cycles, roughly. A block of columns waits for the tensor cores, for L2 or for memory.
int64_t fp8_cost(const GemmShape& shape, const GemmPlan& plan, const GpuFeatures& features) {
  constexpr int kTileOverhead = 1500;
  constexpr int kCacheBytesPerCycle = 45;
  constexpr int kMemoryBytesPerCycle = 16;
  const int weight_bytes = plan.block_row_tiles * kFp8BlockBytes;
  const int tensor = 2 * std::max(plan.tile_tokens, 36) * ceil_div(plan.block_row_tiles, 4) + 100;
  const int cache = (weight_bytes + plan.tile_tokens * kFp8BlockCols) / kCacheBytesPerCycle;
  const int memory = weight_bytes / (kMemoryBytesPerCycle * plan.token_tiles);
  const int64_t item = int64_t{shape.k_tiles / 2} * std::max({tensor, cache, memory}) + kTileOverhead;
  return ceil_div(plan.items, features.sms) * item;
}

}  // namespace

GemmPlan plan_fp8_gemm(const GemmShape& shape, int tokens, Epilogue epilogue, bool can_stage,
                       const GpuFeatures& features) {
  const int output_bytes = epilogue == Epilogue::kGated ? 1 : 2;
  GemmPlan best;
  int64_t best_cost = std::numeric_limits<int64_t>::max();
  for (const int tile_tokens : std::array{16, 32, 64, 128, 256}) {
    for (int row_tiles = tile_tokens > kWgmmaSmallTokens ? kWgmmaRowTiles : 1; row_tiles <= kWgmmaRowTiles;
         ++row_tiles) {
      const GemmPlan plan = fp8_plan(shape, tokens, tile_tokens, row_tiles, can_stage ? output_bytes : 0, features);
      const int64_t cost = fp8_cost(shape, plan, features);
      if (cost < best_cost) {
        best = plan;
        best_cost = cost;
      }
    }
  }
  return best;
}

GemmPlan plan_block_scaled_gemm(const GemmShape& shape, int tokens) {
  GemmPlan plan{.tile_tokens = tokens <= 8 ? 8 : kBlockScaledTokens, .block_row_tiles = kMaxKParts / shape.k_parts};
  plan.token_tiles = ceil_div(tokens, plan.tile_tokens);
  plan.row_blocks = ceil_div(shape.row_tiles, plan.block_row_tiles);
  plan.items = plan.token_tiles * plan.row_blocks;
  plan.blocks = plan.items;
  plan.threads = 32 * plan.block_row_tiles * shape.k_parts;
  plan.shared_bytes = shape.k_parts > 1 ? plan.threads / 32 * kTileRows * plan.tile_tokens * 4 : 0;
  return plan;
}

}  // namespace lockstep::cuda
