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

int64_t estimate_cycles(const GemmShape& shape, int tokens, Epilogue epilogue, const MmaPlan& plan,
                        const GpuFeatures& features) {
  constexpr std::array kSliceCycles = {240.0, 680.0, 2060.0};
  const MmaTile& tile = kMmaTiles.at(plan.tile);
  const int rounds = ceil_div(plan.token_tiles * plan.row_blocks * plan.splits, features.sms);
  const int folds = plan.splits > 1 ? 0 : shape.k_parts - 1;
  const double storing = tile.row_tiles() * tile.tokens * (plan.splits > 1 ? 2 : 1 + 1.2 * folds);
  const double on_sms = rounds * (kSliceCycles.at(plan.tile) * shape.k_tiles / plan.splits + storing);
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

int grouped_mma_tile(int expert_tokens) { return expert_tokens <= 40 ? 1 : 2; }

MmaPlan plan_grouped_mma(const GemmShape& shape, int tile, const GpuFeatures& features) {
  return plan_tile(shape, tile, features);
}

}  // namespace lockstep::cuda
