#include "backend/cuda/gemm/plan.h"

#include <algorithm>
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
  GemmPlan plan{.tile_tokens = tile_tokens, .block_row_tiles = row_tiles};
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

GemmPlan plan_mma_gemm(const GemmShape& shape, int tokens, const GpuFeatures& features) {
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

GemmPlan plan_grouped_gemm(const GemmShape& shape, int tile_tokens, const GpuFeatures& features) {
  GemmPlan plan = mma_plan(shape, tile_tokens, tile_tokens, kWgmmaRowTiles, features);
  plan.items = 0;
  plan.blocks = features.sms * (plan.shared_bytes <= half_of_shared(features) ? 2 : 1);
  return plan;
}

}  // namespace lockstep::cuda
