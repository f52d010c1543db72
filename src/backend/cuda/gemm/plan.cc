#include "backend/cuda/gemm/plan.h"

#include <algorithm>
#include <array>
#include <limits>

#include "base/integers.h"

namespace lockstep::cuda {
namespace {

constexpr int kSwizzleBytes = 1024;
constexpr int kInputRowBytes = kSlabCols * 2;
constexpr int kLeadBytes = 80 << 10;

// Leaves room for the next kernel's block, which loads its weights while this one computes.
int half_of_shared(const Machine& machine) { return (machine.shared_bytes - kReservedBytesPerBlock) / 2; }

void fit_stages(ProductPlan& plan, int input_bytes, int weight_bytes, int budget) {
  plan.stage_transfer_bytes = input_bytes + weight_bytes;
  plan.input_stage_bytes = round_up(input_bytes, kSwizzleBytes);
  plan.weight_stage_bytes = round_up(weight_bytes, 128);
  const int fixed = plan.epilogue_bytes + kTokenScaleBytes + kBarrierBytes;
  const int stage = plan.input_stage_bytes + plan.weight_stage_bytes;
  plan.stages = std::min(kMaxStages, (budget - fixed) / stage);
  plan.lead_stages = kLeadBytes / weight_bytes;
  plan.shared_bytes = fixed + plan.stages * stage;
}

ProductPlan narrow_plan(const ProductShape& shape, int tokens, int tile_tokens, int row_tiles, const Machine& machine) {
  ProductPlan plan{.kernel = ProductKernel::kNarrow, .tile_tokens = tile_tokens, .block_row_tiles = row_tiles};
  const int warps = row_tiles * shape.segments;
  const int stage_slabs = narrow_stage_slabs(shape.packing);
  plan.token_tiles = ceil_div(tokens, tile_tokens);
  plan.row_blocks = ceil_div(shape.row_tiles, row_tiles);
  plan.items = plan.token_tiles * plan.row_blocks;
  plan.blocks = std::min(machine.sms, plan.items);
  plan.threads = 32 * (warps + 1);
  plan.epilogue_bytes = shape.segments > 1 ? warps * kSlabRows * kNarrowMaxTokens * 4 : 0;
  const int input_bytes = shape.segments * stage_slabs * tile_tokens * kInputRowBytes;
  const int weight_bytes = warps * stage_slabs * slab_bytes(shape.packing);
  fit_stages(plan, input_bytes, weight_bytes, machine.shared_bytes);
  return plan;
}

ProductPlan best_narrow_plan(const ProductShape& shape, int tokens, const Machine& machine) {
  for (int tile_tokens = std::min(tokens, kNarrowMaxTokens);; tile_tokens = ceil_div(tile_tokens, 2)) {
    ProductPlan best;
    int best_cost = std::numeric_limits<int>::max();
    for (int row_tiles = 1; row_tiles * shape.segments <= kNarrowWarps; ++row_tiles) {
      const ProductPlan plan = narrow_plan(shape, tokens, tile_tokens, row_tiles, machine);
      // A round with few warps is bound by latency and takes no less time than one with eight.
      const int cost = ceil_div(plan.items, machine.sms) * std::max(row_tiles * shape.segments, 8) * 16 + row_tiles;
      if (plan.stages >= 2 && cost < best_cost) {
        best = plan;
        best_cost = cost;
      }
    }
    if (best.stages >= 2) return best;
  }
}

ProductPlan wide_plan(const ProductShape& shape, int tokens, int tile_tokens, int splits, Finish finish,
                      const Machine& machine) {
  ProductPlan plan{.kernel = ProductKernel::kWide, .tile_tokens = tile_tokens, .block_row_tiles = kWideRowTiles};
  const bool small = tile_tokens <= kWideSmallTokens;
  plan.token_tiles = ceil_div(tokens, tile_tokens);
  plan.splits = splits;
  plan.store_tokens = tile_tokens;
  plan.row_blocks = ceil_div(shape.row_tiles, kWideRowTiles);
  plan.items = plan.token_tiles * plan.row_blocks * splits;
  plan.blocks = std::min(plan.items, machine.sms * (small ? 2 : 1));
  plan.threads = small ? 288 : 384;
  if (splits == 1 && finish != Finish::kFloat) {
    plan.epilogue_bytes = tile_tokens * kWideRowTiles * kSlabRows * (finish == Finish::kGated ? 1 : 2);
  }
  fit_stages(plan, tile_tokens * kInputRowBytes, kWideRowTiles * slab_bytes(shape.packing),
             small ? half_of_shared(machine) : machine.shared_bytes);
  return plan;
}

// In cycles, roughly.
int64_t wide_cost(const ProductShape& shape, const ProductPlan& plan, int tokens, const Machine& machine) {
  constexpr int kTileOverhead = 1500;
  constexpr int kFoldLaunch = 4000;
  constexpr int kFoldBytesPerCycle = 1200;
  constexpr int kMemoryBytesPerCycle = 14;  // for each multiprocessor, when all of them read
  // Expanding a stage of weights takes this long however few the tokens.
  const int tensor_cycles = std::max(4 * plan.tile_tokens + 60, plan.tile_tokens > kWideSmallTokens ? 680 : 290);
  const int stage_bytes = kWideRowTiles * slab_bytes(shape.packing);
  const int64_t item =
      int64_t{shape.slabs / plan.splits} * std::max(tensor_cycles, stage_bytes / (2 * kMemoryBytesPerCycle)) +
      kTileOverhead;
  const int64_t memory =
      int64_t{plan.row_blocks} * shape.slabs * stage_bytes / (int64_t{machine.sms} * kMemoryBytesPerCycle);
  const int64_t partial_bytes = int64_t{plan.splits} * tokens * shape.row_tiles * kSlabRows * 4;
  const int64_t fold = plan.splits > 1 ? kFoldLaunch + 2 * partial_bytes / kFoldBytesPerCycle : 0;
  return std::max(ceil_div(plan.items, machine.sms) * item, memory) + fold;
}

ProductPlan best_wide_plan(const ProductShape& shape, int tokens, Finish finish, const Machine& machine) {
  const bool partials_fit = int64_t{shape.segments} * tokens * shape.row_tiles * kSlabRows * 4 <= machine.scratch_bytes;
  ProductPlan best;
  int64_t best_cost = std::numeric_limits<int64_t>::max();
  for (const int tile_tokens : std::array{16, 32, 64, 128, 176, 256}) {
    for (const int splits : std::array{1, shape.segments}) {
      if (splits > 1 ? !partials_fit : shape.segments > 1 && !wide_tile_folds(tile_tokens)) continue;
      const ProductPlan plan = wide_plan(shape, tokens, tile_tokens, splits, finish, machine);
      const int64_t cost = wide_cost(shape, plan, tokens, machine);
      if (cost < best_cost) {
        best = plan;
        best_cost = cost;
      }
    }
  }
  return best;
}

}  // namespace

int choose_segments(int row_tiles, int slabs, bool gated) {
  constexpr int kEnoughWarps = 1024;
  constexpr int kUsualSms = 132;
  if (gated) return 1;
  const auto fits_one_round = [&](int segments) { return row_tiles <= kUsualSms * (kNarrowWarps / segments); };
  int segments = 1;
  while (segments < kMaxSegments && row_tiles * segments < kEnoughWarps && slabs % (2 * segments) == 0 &&
         slabs >= 8 * segments && fits_one_round(2 * segments)) {
    segments *= 2;
  }
  // Two row tiles then fill a chain's twelve warps.
  if (segments == 4 && slabs % 12 == 0 && fits_one_round(6)) return 6;
  if (segments == 1 && slabs % 3 == 0 && slabs >= 24 && fits_one_round(3)) return 3;
  return segments;
}

ProductPlan plan_product(const ProductShape& shape, int tokens, Finish finish, const Machine& machine) {
  if (!machine.has_wgmma) return best_narrow_plan(shape, tokens, machine);
  return best_wide_plan(shape, tokens, finish, machine);
}

ProductPlan plan_grouped_product(const ProductShape& shape, int tile_tokens, Finish finish, const Machine& machine) {
  ProductPlan plan = machine.has_wgmma ? wide_plan(shape, tile_tokens, tile_tokens, 1, finish, machine)
                                       : narrow_plan(shape, tile_tokens, tile_tokens, kWideRowTiles, machine);
  plan.items = 0;
  plan.store_tokens = kSortedRowUnit;
  plan.blocks = machine.sms * (plan.shared_bytes <= half_of_shared(machine) ? 2 : 1);
  return plan;
}

}  // namespace lockstep::cuda
