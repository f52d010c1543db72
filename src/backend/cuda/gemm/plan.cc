#include "backend/cuda/gemm/plan.h"

#include <algorithm>
#include <array>
#include <limits>

#include "base/integers.h"

namespace lockstep::cuda {
namespace {

constexpr int kSwizzleBytes = 1024;
constexpr int kInputRowBytes = kTileCols * 2;
constexpr int kLeadBytes = 80 << 10;

// Leaves room for the next kernel's block, which loads its weights while this one computes.
int half_of_shared(const GpuFeatures& features) { return (features.shared_bytes - kReservedBytesPerBlock) / 2; }

void fit_stages(GemmPlan& plan, int input_bytes, int weight_bytes, int budget) {
  plan.stage_transfer_bytes = input_bytes + weight_bytes;
  plan.input_stage_bytes = round_up(input_bytes, kSwizzleBytes);
  plan.weight_stage_bytes = round_up(weight_bytes, 128);
  const int fixed = plan.epilogue_bytes + kTokenScaleBytes + kBarrierBytes;
  const int stage = plan.input_stage_bytes + plan.weight_stage_bytes;
  plan.stages = std::min(kMaxStages, (budget - fixed) / stage);
  plan.lead_stages = kLeadBytes / weight_bytes;
  plan.shared_bytes = fixed + plan.stages * stage;
}

GemmPlan mma_plan(const GemmShape& shape, int tokens, int tile_tokens, int row_tiles, const GpuFeatures& features) {
  GemmPlan plan{.kernel = GemmKernel::kMma, .tile_tokens = tile_tokens, .block_row_tiles = row_tiles};
  const int warps = row_tiles * shape.k_parts;
  const int stage_tiles = mma_stage_tiles(shape.packing);
  plan.token_tiles = ceil_div(tokens, tile_tokens);
  plan.row_blocks = ceil_div(shape.row_tiles, row_tiles);
  plan.items = plan.token_tiles * plan.row_blocks;
  plan.blocks = std::min(features.sms, plan.items);
  plan.threads = 32 * (warps + 1);
  plan.epilogue_bytes = shape.k_parts > 1 ? warps * kTileRows * kMmaMaxTokens * 4 : 0;
  const int input_bytes = shape.k_parts * stage_tiles * tile_tokens * kInputRowBytes;
  const int weight_bytes = warps * stage_tiles * weight_tile_bytes(shape.packing);
  fit_stages(plan, input_bytes, weight_bytes, features.shared_bytes);
  return plan;
}

GemmPlan best_mma_plan(const GemmShape& shape, int tokens, const GpuFeatures& features) {
  for (int tile_tokens = std::min(tokens, kMmaMaxTokens);; tile_tokens = ceil_div(tile_tokens, 2)) {
    GemmPlan best;
    int best_cost = std::numeric_limits<int>::max();
    for (int row_tiles = 1; row_tiles * shape.k_parts <= kMmaWarps; ++row_tiles) {
      const GemmPlan plan = mma_plan(shape, tokens, tile_tokens, row_tiles, features);
      // A round with few warps is bound by latency and takes no less time than one with eight.
      const int cost = ceil_div(plan.items, features.sms) * std::max(row_tiles * shape.k_parts, 8) * 16 + row_tiles;
      if (plan.stages >= 2 && cost < best_cost) {
        best = plan;
        best_cost = cost;
      }
    }
    if (best.stages >= 2) return best;
  }
}

GemmPlan wgmma_plan(const GemmShape& shape, int tokens, int tile_tokens, int splits, Epilogue epilogue,
                    const GpuFeatures& features) {
  GemmPlan plan{.kernel = GemmKernel::kWgmma, .tile_tokens = tile_tokens, .block_row_tiles = kWgmmaRowTiles};
  const bool small = tile_tokens <= kWgmmaSmallTokens;
  plan.token_tiles = ceil_div(tokens, tile_tokens);
  plan.splits = splits;
  plan.store_tokens = tile_tokens;
  plan.row_blocks = ceil_div(shape.row_tiles, kWgmmaRowTiles);
  plan.items = plan.token_tiles * plan.row_blocks * splits;
  plan.blocks = std::min(plan.items, features.sms * (small ? 2 : 1));
  plan.threads = small ? 288 : 384;
  if (splits == 1 && epilogue != Epilogue::kFloat) {
    plan.epilogue_bytes = tile_tokens * kWgmmaRowTiles * kTileRows * (epilogue == Epilogue::kGated ? 1 : 2);
  }
  fit_stages(plan, tile_tokens * kInputRowBytes, kWgmmaRowTiles * weight_tile_bytes(shape.packing),
             small ? half_of_shared(features) : features.shared_bytes);
  return plan;
}

// In cycles, roughly.
int64_t wgmma_cost(const GemmShape& shape, const GemmPlan& plan, int tokens, const GpuFeatures& features) {
  constexpr int kTileOverhead = 1500;
  constexpr int kReduceLaunch = 4000;
  constexpr int kReduceBytesPerCycle = 1200;
  constexpr int kMemoryBytesPerCycle = 14;  // for each SM, when all of them read
  // Expanding a stage of weights takes this long however few the tokens.
  const int tensor_cycles = std::max(4 * plan.tile_tokens + 60, plan.tile_tokens > kWgmmaSmallTokens ? 680 : 290);
  const int stage_bytes = kWgmmaRowTiles * weight_tile_bytes(shape.packing);
  const int64_t item =
      int64_t{shape.k_tiles / plan.splits} * std::max(tensor_cycles, stage_bytes / (2 * kMemoryBytesPerCycle)) +
      kTileOverhead;
  const int64_t memory =
      int64_t{plan.row_blocks} * shape.k_tiles * stage_bytes / (int64_t{features.sms} * kMemoryBytesPerCycle);
  const int64_t partial_bytes = int64_t{plan.splits} * tokens * shape.row_tiles * kTileRows * 4;
  const int64_t reduce = plan.splits > 1 ? kReduceLaunch + 2 * partial_bytes / kReduceBytesPerCycle : 0;
  return std::max(ceil_div(plan.items, features.sms) * item, memory) + reduce;
}

GemmPlan best_wgmma_plan(const GemmShape& shape, int tokens, Epilogue epilogue, const GpuFeatures& features) {
  const bool partials_fit = int64_t{shape.k_parts} * tokens * shape.row_tiles * kTileRows * 4 <= kPartialsBytes;
  GemmPlan best;
  int64_t best_cost = std::numeric_limits<int64_t>::max();
  for (const int tile_tokens : std::array{16, 32, 64, 128, 176, 256}) {
    for (const int splits : std::array{1, shape.k_parts}) {
      if (splits > 1 ? !partials_fit : shape.k_parts > 1 && !wgmma_tile_reduces(tile_tokens)) continue;
      const GemmPlan plan = wgmma_plan(shape, tokens, tile_tokens, splits, epilogue, features);
      const int64_t cost = wgmma_cost(shape, plan, tokens, features);
      if (cost < best_cost) {
        best = plan;
        best_cost = cost;
      }
    }
  }
  return best;
}

}  // namespace

int choose_k_parts(int row_tiles, int k_tiles, bool gated) {
  constexpr int kEnoughWarps = 1024;
  constexpr int kUsualSms = 132;
  if (gated) return 1;
  const auto fits_one_round = [&](int k_parts) { return row_tiles <= kUsualSms * (kMmaWarps / k_parts); };
  int k_parts = 1;
  while (k_parts < kMaxKParts && row_tiles * k_parts < kEnoughWarps && k_tiles % (2 * k_parts) == 0 &&
         k_tiles >= 8 * k_parts && fits_one_round(2 * k_parts)) {
    k_parts *= 2;
  }
  // Two row tiles then fill a fused GEMV's twelve warps.
  if (k_parts == 4 && k_tiles % 12 == 0 && fits_one_round(6)) return 6;
  if (k_parts == 1 && k_tiles % 3 == 0 && k_tiles >= 24 && fits_one_round(3)) return 3;
  return k_parts;
}

GemmPlan plan_gemm(const GemmShape& shape, int tokens, Epilogue epilogue, const GpuFeatures& features) {
  if (!features.has(kWgmma)) return best_mma_plan(shape, tokens, features);
  return best_wgmma_plan(shape, tokens, epilogue, features);
}

GemmPlan plan_grouped_gemm(const GemmShape& shape, int tile_tokens, Epilogue epilogue, const GpuFeatures& features) {
  GemmPlan plan = features.has(kWgmma) ? wgmma_plan(shape, tile_tokens, tile_tokens, 1, epilogue, features)
                                       : mma_plan(shape, tile_tokens, tile_tokens, kWgmmaRowTiles, features);
  plan.items = 0;
  plan.store_tokens = kSortedRowUnit;
  plan.blocks = features.sms * (plan.shared_bytes <= half_of_shared(features) ? 2 : 1);
  return plan;
}

}  // namespace lockstep::cuda
