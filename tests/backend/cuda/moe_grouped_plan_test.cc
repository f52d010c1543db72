#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <set>
#include <tuple>
#include <utility>
#include <vector>

#include "backend/cuda/gpus.h"
#include "backend/cuda/moe/grouped_plan.h"

namespace lockstep::cuda {
namespace {

constexpr ExpertShape kQwen{256, 8, 512, 512};

ExpertLayout layout_of(Packing up, Packing down, int hidden, int width) {
  if (width == 0) return {};
  return {{{up, width / 8, hidden / kTileCols}}, {{down, hidden / kTileRows, width / kTileCols}}};
}

GroupedPlan plan(const ExpertShape& shape, Packing up, Packing down, int tokens, const GpuFeatures& features) {
  return plan_grouped_experts(shape, layout_of(up, down, 2048, shape.width),
                              layout_of(up, down, 2048, shape.shared_width), tokens, features);
}

void expect_each_item_once_and_after_its_inputs(const GroupedPlan& made, int routed_tiles) {
  std::set<std::tuple<int, int, int>> seen;
  std::map<std::pair<int, int>, int> blocks_of_tile;
  for (int number = 0;; ++number) {
    const Ticket ticket = read_ticket(made, routed_tiles, number);
    if (ticket.gemm == kExpertGemms) break;
    ASSERT_LT(ticket.tile, ticket.gemm >= kSharedUp ? made.shared_tiles : routed_tiles);
    ASSERT_LT(ticket.row_block, made.cuts[ticket.gemm].row_blocks);
    ASSERT_TRUE(seen.emplace(ticket.gemm, ticket.tile, ticket.row_block).second);
    ++blocks_of_tile[{ticket.gemm, ticket.tile}];
    if (!is_down(ticket.gemm)) continue;
    ASSERT_EQ((blocks_of_tile[{ticket.gemm - 1, ticket.tile}]), made.cuts[ticket.gemm - 1].row_blocks);
  }
  const auto items = [&](int up) { return made.cuts[up].row_blocks + made.cuts[up + 1].row_blocks; };
  const int count = routed_tiles * items(kRoutedUp) + made.shared_tiles * items(kSharedUp);
  EXPECT_EQ(std::ssize(seen), count);
  EXPECT_EQ(read_ticket(made, routed_tiles, count + made.blocks).gemm, kExpertGemms);
}

TEST(GroupedExpertsPlan, TicketsNameEachItemOnceAndAfterItsInputs) {
  for (const ExpertShape& shape : {kQwen, ExpertShape{128, 8, 704}, ExpertShape{60, 4, 1408, 5632}}) {
    for (const int sms : {1, 20, 132}) {
      for (const int routed_tiles : {1, 8, 99, 100, 700}) {
        expect_each_item_once_and_after_its_inputs(plan(shape, Packing::kNvfp4, Packing::kNvfp4, 300, hopper(sms)),
                                                   routed_tiles);
      }
    }
  }
}

void expect_fit(Packing up, Packing down, int tokens) {
  SCOPED_TRACE(testing::Message() << packing_name(up) << " and " << packing_name(down) << ", " << tokens << " tokens");
  const GroupedPlan made = plan(kQwen, up, down, tokens, kHopper);
  EXPECT_GE(made.stages, 3);
  EXPECT_LE(made.shared_bytes, kHopper.shared_bytes);
  EXPECT_EQ(made.input_stage_bytes % 1024, 0);
  EXPECT_EQ(made.weight_stage_bytes % 128, 0);
  EXPECT_EQ(made.tile_tokens % made.tile_unit, 0);
  for (const ExpertGemmCut& cut : made.cuts) {
    EXPECT_LE(cut.piece_bytes, 2048);  // the longest side of a TMA box
    EXPECT_LE(cut.piece_bytes * kItemRowTiles, made.weight_stage_bytes);
    EXPECT_LE(cut.stage_panels * made.tile_tokens * kPanelBytes, made.input_stage_bytes);
  }
}

TEST(GroupedExpertsPlan, StagesHoldAnyTwoPackingsWithinSharedMemory) {
  for (const int tokens : {9, 1024, 16384}) {
    expect_fit(Packing::kNativeFp8, Packing::kNativeFp8, tokens);
    for (const PackingLayout& up : kPackingLayouts) {
      for (const PackingLayout& down : kPackingLayouts) {
        if (!is_native(up.packing) && !is_native(down.packing)) expect_fit(up.packing, down.packing, tokens);
      }
    }
  }
}

TEST(GroupedExpertsPlan, ALayerIsNativeOnlyAsAWhole) {
  const uint8_t scale = 0;
  const MatrixView blocks{.type = DType::kFp8, .rows = 256, .cols = 256, .scales = {&scale, DType::kBF16, 128, 128}};
  MatrixView fine_blocks = blocks;
  fine_blocks.scales.block_rows = 64;
  const auto native_experts = [&](const MatrixView& shared_down, const InputRule& rule) {
    const ExpertsSource source{
        .shape = {.experts = 4, .active = 2, .width = 256, .shared_width = 256, .shared_gated = false},
        .router = {DType::kBF16, 4, 256},
        .routed = std::vector(4, ExpertSource{blocks, blocks, blocks}),
        .shared = {blocks, blocks, shared_down}};
    return std::ranges::count_if(std::vector{plan_routed_experts(source, rule), plan_shared_expert(source, rule)},
                                 &ExpertLayout::is_native);
  };
  EXPECT_EQ(native_experts(blocks, {8, kHopper}), 2);
  EXPECT_EQ(native_experts(blocks, {16, kHopper}), 0);
  EXPECT_EQ(native_experts(blocks, {8, kRtx5090}), 0);
  EXPECT_EQ(native_experts(fine_blocks, {8, kHopper}), 0);
  EXPECT_EQ(native_experts({DType::kBF16, 256, 256}, {8, kHopper}), 0);
}

}  // namespace
}  // namespace lockstep::cuda
