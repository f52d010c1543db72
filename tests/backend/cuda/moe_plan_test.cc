#include <gtest/gtest.h>

#include <array>

#include "backend/cuda/gpus.h"
#include "backend/cuda/moe/decode_plan.h"
#include "backend/cuda/weights/native_layout.h"

namespace lockstep::cuda {
namespace {

struct Layer {
  int hidden;
  ExpertShape shape;
};

constexpr Layer kQwen{2048, {256, 8, 512, 512}};
constexpr Layer kGlm{4096, {288, 8, 2048, 2048}};
constexpr std::array kLayers = {kQwen,
                                kGlm,
                                Layer{2304, {256, 8, 1024, 1024}},
                                Layer{2816, {128, 8, 704}},
                                Layer{2048, {60, 4, 1408, 5632}},
                                Layer{128, {512, 16, 64, 64}},
                                Layer{64, {2, 1, 64}}};

ExpertLayout layout_of(Packing packing, int hidden, int width) {
  if (width == 0) return {};
  const auto k_tiles = [&](int columns) {
    return round_up(columns / kTileCols, packing == Packing::kNativeFp8 ? 2 : 1);
  };
  return {{{packing, width / 8, k_tiles(hidden)}}, {{packing, hidden / kTileRows, k_tiles(width)}}};
}

ExpertSchedule plan(const Layer& layer, Packing packing, int tokens, const GpuFeatures& features) {
  const int tiles = ceil_div(layer.shape.experts + 1, kTileRows);
  const int k_tiles = layer.hidden / kTileCols;
  const std::array router = {GemmShape{Packing::kBf16, tiles, k_tiles, choose_k_parts(tiles, k_tiles, false)}};
  return plan_moe_decode({layer.shape, router, layout_of(packing, layer.hidden, layer.shape.width),
                          layout_of(packing, layer.hidden, layer.shape.shared_width)},
                         tokens, features.sms, features);
}

void expect_inside(const ExpertRing& ring, int inputs_end, int end, int tile_bytes) {
  EXPECT_GE(ring.offset, inputs_end);
  EXPECT_EQ(ring.offset % 16, 0);
  EXPECT_GE(ring.piece_bytes, tile_bytes);
  EXPECT_GE(ring.pieces, 1);
  EXPECT_LE(ring.pieces, kMaxRingPieces);
  EXPECT_LE(ring.offset + ring.bytes(), end);
}

// What is in use at the same time must not overlap.
void expect_laid_out(const ExpertSchedule& made, int hidden, Packing packing) {
  const bool is_native = packing == Packing::kNativeFp8;
  const int end = made.shared_bytes;
  const int input_end = made.inputs_offset + 2 * hidden + (is_native ? round_up(hidden, kFp8BlockCols) : 0);
  const int up_end = made.up.offset + made.up.bytes();
  EXPECT_GE(made.logits_offset, made.down.barriers_offset + 8 * kMaxRingPieces + (made.warps - 1) * kWarpBarrierBytes);
  expect_inside(made.up, input_end, end, weight_tile_bytes(packing));
  EXPECT_GE(made.router_inputs_offset, made.starts_shared_early ? up_end : input_end);
  expect_inside(made.router, made.router_inputs_offset + made.router.warps * made.router_row_bytes, end,
                weight_tile_bytes(Packing::kBf16));
  EXPECT_GE(made.inner_offset, made.starts_down_early ? up_end : made.inputs_offset);
  const int inner_bytes = is_native ? round_up(made.down.warps, 4) * made.inner_blocks * kFp8BlockCols
                                    : 2 * made.choices * made.inner_stride;
  expect_inside(made.down, made.inner_offset + inner_bytes, end, weight_tile_bytes(packing));
}

void expect_covered(const Layer& layer, Packing packing, int tokens, const GpuFeatures& features) {
  const ExpertShape& shape = layer.shape;
  SCOPED_TRACE(testing::Message() << shape.width << "x" << layer.hidden << " " << packing_name(packing) << ", "
                                  << tokens << " tokens on " << features.sms);
  const ExpertSchedule made = plan(layer, packing, tokens, features);
  EXPECT_LE(made.blocks * made.tokens, features.sms);
  EXPECT_GE(made.tokens, features.sms > 30 ? tokens : 1);
  EXPECT_LE(made.shared_bytes, features.shared_bytes);
  EXPECT_GE(made.expert_runs * made.run_tiles * 8, shape.width);
  EXPECT_GE((made.runs - shape.active * made.expert_runs) * made.run_tiles * 8, shape.shared_width);
  EXPECT_GE(made.blocks * made.up.warps, made.runs);
  EXPECT_LT(made.up.warps, made.warps);
  EXPECT_GE(made.blocks * made.down_tiles * kTileRows, layer.hidden);
  const int teams = made.down.warps / made.choices;
  EXPECT_GE(teams * made.team_tiles, made.down_tiles);
  EXPECT_GE(teams * made.team_units * 8, made.inner_stride);
  EXPECT_LE(made.down.first_warp + made.down.warps, made.warps);
  EXPECT_LE(made.warps, kMostExpertWarps);
  // Four warps that the router leaves free quantise the input.
  EXPECT_GE(made.warps - made.router.warps, 4);
  EXPECT_LE(kTicketBytes + 2 * made.tokens * made.copies * made.exchange_bytes, exchange_bytes(shape));
  expect_laid_out(made, layer.hidden, packing);
}

TEST(MoeDecodePlan, CoversEveryTileWithinSharedMemory) {
  for (const GpuFeatures& features : real_cards({hopper(20), rtx50(20)})) {
    for (const Layer& layer : kLayers) {
      for (const Packing packing :
           {Packing::kIQ1_S, Packing::kNvfp4, Packing::kInt6Fine, Packing::kFp8, Packing::kBf16}) {
        for (int tokens = 1; tokens <= kGemvTokens; ++tokens) expect_covered(layer, packing, tokens, features);
      }
    }
  }
}

TEST(MoeDecodePlan, NativeFp8HasWholeWarpgroupsAndAWarpToSpare) {
  for (const GpuFeatures& features : {kHopper, hopper(20)}) {
    for (const Layer& layer : kLayers) {
      for (int tokens = 1; tokens <= kGemvTokens; ++tokens) {
        expect_covered(layer, Packing::kNativeFp8, tokens, features);
        const ExpertSchedule made = plan(layer, Packing::kNativeFp8, tokens, features);
        EXPECT_LT(round_up(made.up.warps, 4), made.warps);
        EXPECT_EQ(made.down.first_warp % 4, 0);
        EXPECT_LE(made.down.first_warp + round_up(made.down.warps, 4), made.warps);
        EXPECT_GE(made.inner_blocks * kFp8BlockCols, made.inner_stride);
        EXPECT_LE(made.inner_scales_offset + 4 * made.down.warps * made.inner_blocks, made.inputs_offset);
      }
    }
  }
}

TEST(MoeDecodePlan, ASmallGpuTakesAWideLayerInSeveralLaunches) {
  for (const Layer& layer : {kGlm, Layer{4096, {10, 8, 2048, 2048}}}) {
    EXPECT_LT(plan(layer, Packing::kBf16, kGemvTokens, rtx50(20)).tokens, kGemvTokens);
  }
}

TEST(MoeDecodePlan, ASmallLayerFitsBesideAFusedGemvAndOverlapsItsPhases) {
  const ExpertSchedule made = plan(kQwen, Packing::kNvfp4, 1, kHopper);
  EXPECT_LE(made.shared_bytes, kMixerSharedBytes + kReservedBytesPerBlock);
  EXPECT_EQ(made.router.pieces * made.router.piece_bytes, kTileRows * made.router_row_bytes);
  EXPECT_TRUE(made.starts_shared_early);
  EXPECT_TRUE(made.starts_down_early);
}

TEST(MoeDecodePlan, AWideLayerGivesEachWarpOneTileOfEachPhase) {
  const ExpertSchedule made = plan(kGlm, Packing::kNvfp4, 1, kHopper);
  EXPECT_EQ(made.run_tiles, 1);
  EXPECT_EQ(made.team_tiles, 1);
}

}  // namespace
}  // namespace lockstep::cuda
