#include "backend/cuda/moe/grouped_plan.h"

#include <algorithm>
#include <array>

#include "base/integers.h"

namespace lockstep::cuda {
namespace {

// Down starts this many items for each block after the gate and up that it reads.
constexpr int kLagRounds = 3;

ExpertGemmCut cut_of(const GemmShape& shape) {
  const int panel_tiles = shape.packing == Packing::kNativeFp8 ? 2 : 1;
  const int panels = shape.k_tiles / panel_tiles;
  const int stage_panels = grouped_stage_panels(shape.packing);
  return {.row_blocks = ceil_div(shape.row_tiles, kItemRowTiles),
          .panels = panels,
          .stage_panels = stage_panels,
          .steps = ceil_div(panels, stage_panels),
          .piece_bytes = stage_panels * panel_tiles * weight_tile_bytes(shape.packing)};
}

}  // namespace

GroupedPlan plan_grouped_experts(const ExpertShape& shape, const ExpertLayout& routed, const ExpertLayout& shared,
                                 int tokens, const GpuFeatures& features) {
  const bool is_native = routed.is_native();
  // While experts have few tokens, shared memory is better spent on more stages.
  const bool is_sparse = !is_native && int64_t{tokens} * shape.active <= int64_t{shape.experts} * kItemTokens / 4;
  GroupedPlan plan{.tile_tokens = is_sparse ? kItemTokens / 2 : kItemTokens,
                   .tile_unit = is_native ? kItemTokens / 2 : 16,
                   .lead_stages = 4,
                   .blocks = features.sms,
                   .threads = 32 * (is_native ? Fp8Scratch::kWarps : ExpandedScratch::kWarps) + 128};
  const std::array shapes = {routed.gate_up.shape, routed.down.shape, shared.gate_up.shape, shared.down.shape};
  for (int gemm = 0; gemm < kExpertGemms && shapes.at(gemm).row_tiles > 0; ++gemm) {
    const ExpertGemmCut& cut = plan.cuts[gemm] = cut_of(shapes.at(gemm));
    plan.input_stage_bytes = std::max(plan.input_stage_bytes, cut.stage_panels * plan.tile_tokens * kPanelBytes);
    plan.weight_stage_bytes = std::max(plan.weight_stage_bytes, kItemRowTiles * cut.piece_bytes);
  }
  plan.shared_tiles = shape.shared_width > 0 ? ceil_div(tokens, plan.tile_tokens) : 0;
  plan.lag_tiles = ceil_div(kLagRounds * plan.blocks, plan.cuts[kRoutedUp].row_blocks);
  const int fixed = sizeof(GroupedHeader) + (is_native ? sizeof(Fp8Scratch) : sizeof(ExpandedScratch));
  const int stage = plan.input_stage_bytes + plan.weight_stage_bytes;
  plan.stages = std::min(is_native ? Fp8Scratch::kStages : kMostGroupedStages, (features.shared_bytes - fixed) / stage);
  plan.header_offset = plan.stages * stage;
  plan.shared_bytes = plan.header_offset + fixed;
  return plan;
}

}  // namespace lockstep::cuda
