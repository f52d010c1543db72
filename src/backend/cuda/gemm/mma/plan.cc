#include "backend/cuda/gemm/mma/plan.h"

#include <cmath>

#include "base/integers.h"

namespace lockstep::cuda {
namespace {

constexpr int kBandTokens = 2048;

MmaPlan plan_tile(const GemmShape& shape, int index, const GpuFeatures& features) {
  const MmaTile& tile = kMmaTiles.at(index);
  return {.tile = index,
          .row_blocks = ceil_div(shape.row_tiles, tile.row_tiles()),
          .band_tiles = kBandTokens / tile.tokens,
          .blocks = features.sms * tile.blocks(shape.packing),
          .threads = 32 * tile.warps,
          .stages = tile.stages(shape.packing),
          .stage_bytes = tile.stage_bytes(shape.packing),
          .weight_tile_bytes = weight_tile_bytes(shape.packing)};
}

int64_t partial_bytes(const GemmShape& shape, int tokens) {
  return int64_t{shape.k_parts} * tokens * shape.row_tiles * kTileRows * 4;
}

// The cycles of one block for a k-slice. They were fitted on an H100 to the times of every tile, for the matrices of a
// 9B model's layer in NVFP4, at 20 to 2,048 tokens.
struct SliceCost {
  int expanding = 0;
  int group = 0;    // for each 16 tokens
  int latency = 0;  // what the blocks of an SM take together at least, with so shallow a ring
};
constexpr auto kSliceCosts = std::to_array<SliceCost>({{150, 55, 530}, {270, 95, 1150}, {545, 193, 0}});
static_assert(kSliceCosts.size() == kMmaTiles.size());

int64_t estimate_cycles(const GemmShape& shape, int tokens, Epilogue epilogue, const MmaPlan& plan,
                        const GpuFeatures& features) {
  const MmaTile& tile = kMmaTiles.at(plan.tile);
  const SliceCost& cost = kSliceCosts.at(plan.tile);
  const int tile_tokens = std::min(tokens, tile.tokens);
  const auto together = [&](int blocks) {
    return blocks == 0 ? 0.0
                       : std::max(blocks * (cost.expanding + cost.group * ceil_div(tile_tokens, 16)), cost.latency);
  };
  // Of the busiest SM.
  const int items = ceil_div(plan.token_tiles * plan.row_blocks * plan.splits, features.sms);
  const int at_once = tile.blocks(shape.packing);
  const int full_rounds = items / at_once;
  const double slice = full_rounds * together(at_once) + together(items % at_once);
  const double storing = tile.row_tiles() * tile_tokens * (plan.splits > 1 ? 2 : 2 * shape.k_parts - 1);
  const double on_sms = slice * shape.k_tiles / plan.splits + items * storing;
  // An RMSNorm runs anyway, and adds a few megabytes in no more time. Otherwise that takes a launch of its own.
  const auto bytes = static_cast<double>(partial_bytes(shape, tokens));
  const double reduction =
      epilogue == Epilogue::kAddToResidual ? std::max(bytes - 6e6, 0.0) / 1800 : 2100 + bytes / 1600;
  return std::llround(on_sms + (plan.splits > 1 ? reduction : 0));
}

}  // namespace

std::vector<MmaPlan> mma_plans(const GemmShape& shape, int tokens, Epilogue epilogue, const GpuFeatures& features) {
  std::vector<MmaPlan> plans;
  const auto add = [&](int tile, int splits) {
    MmaPlan plan = plan_tile(shape, tile, features);
    plan.splits = splits;
    plan.token_tiles = ceil_div(tokens, kMmaTiles.at(tile).tokens);
    plan.blocks = std::min(plan.blocks, plan.token_tiles * plan.row_blocks * splits);
    plan.cycles = estimate_cycles(shape, tokens, epilogue, plan, features);
    plans.push_back(plan);
  };
  for (int tile = 0; tile < std::ssize(kMmaTiles); ++tile) {
    add(tile, 1);
    if (shape.k_parts > 1 && partial_bytes(shape, tokens) <= kPartialsBytes) add(tile, shape.k_parts);
  }
  return plans;
}

MmaPlan plan_mma(const GemmShape& shape, int tokens, Epilogue epilogue, const GpuFeatures& features) {
  return std::ranges::min(mma_plans(shape, tokens, epilogue, features), {}, &MmaPlan::cycles);
}

int grouped_mma_tile(int expert_tokens) {
  if (expert_tokens <= 16) return 0;
  return expert_tokens <= 48 ? 1 : 2;
}

MmaPlan plan_grouped_mma(const GemmShape& shape, int tile, const GpuFeatures& features) {
  return plan_tile(shape, tile, features);
}

}  // namespace lockstep::cuda
