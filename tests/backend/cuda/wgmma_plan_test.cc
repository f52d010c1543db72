// The plans of the wgmma GEMMs. These run without a GPU.
#include <gtest/gtest.h>

#include <optional>
#include <utility>

#include "backend/cuda/gemm/wgmma/plan.h"
#include "backend/cuda/gpus.h"
#include "base/integers.h"

namespace lockstep::cuda {
namespace {

GemmShape shape_of(Packing packing, int rows, int columns, bool gated = false) {
  GemmShape shape{packing, ceil_div(rows, kTileRows), columns / kTileCols};
  if (packing != Packing::kNativeFp8) shape.k_parts = choose_k_parts(shape.row_tiles, shape.k_tiles, gated);
  return shape;
}

void expect_launchable(const WgmmaPlan& plan, const GpuFeatures& features) {
  EXPECT_GE(plan.stages, 2);
  EXPECT_LE(plan.stages, kMaxStages);
  EXPECT_GE(plan.in_flight, 1);
  EXPECT_LE(plan.in_flight, plan.stages);
  EXPECT_LE(plan.shared_bytes, features.shared_bytes);
  // The swizzle repeats every 1,024 bytes, and TMA writes each half of shared weights to a multiple of 128.
  EXPECT_EQ((plan.stage_bytes | plan.input_stage_bytes / 2 | plan.staged_bytes) % 1024, 0);
  EXPECT_EQ(plan.weight_stage_bytes / plan.tile.cluster_tokens() % 128, 0);
  EXPECT_EQ(plan.blocks % plan.tile.cluster(), 0);
  EXPECT_GT(plan.blocks, 0);
  EXPECT_LE(plan.blocks, features.sms);
  EXPECT_LE(plan.blocks, plan.items() * plan.tile.cluster());
}

void expect_covered(const WgmmaPlan& plan, const WgmmaProblem& problem) {
  const GemmShape& shape = problem.shape;
  const WgmmaTile& tile = plan.tile;
  EXPECT_GE(plan.token_items * tile.cluster_tokens() * tile.tokens, problem.tokens);
  EXPECT_GE(plan.row_items / plan.splits * tile.cluster_rows() * tile.groups * kGroupRowTiles, shape.row_tiles);
  EXPECT_EQ(plan.slices * plan.splits * (shape.packing == Packing::kNativeFp8 ? 2 : 1), shape.k_tiles);
  // Split-K parts may be summed side by side or in turn, but never cut elsewhere.
  if (plan.splits == 1) {
    EXPECT_TRUE(shape.k_parts == 1 || tile_reduces(tile.groups, tile.tokens));
  } else {
    EXPECT_EQ(plan.splits, shape.k_parts);
    EXPECT_LE(int64_t{4} * plan.splits * problem.tokens * shape.row_tiles * kTileRows, kPartialsBytes);
  }
}

void expect_all_plans_run(const WgmmaProblem& problem) {
  SCOPED_TRACE(testing::Message() << packing_name(problem.shape.packing) << " " << problem.shape.row_tiles << "x"
                                  << problem.shape.k_tiles << " m=" << problem.tokens);
  for (const GpuFeatures& features : {kHopper, hopper(113), hopper(1)}) {
    for (const WgmmaPlan& plan : wgmma_plans(problem, features)) {
      expect_launchable(plan, features);
      expect_covered(plan, problem);
    }
  }
}

TEST(WgmmaPlan, EveryTileFitsCoversTheOutputsAndKeepsTheSplitKParts) {
  for (int packing = 0; packing <= static_cast<int>(Packing::kNativeFp8); ++packing) {
    for (const auto& [rows, columns] : {std::pair{4, 128}, {133, 640}, {4096, 12288}, {12352, 4096}, {248320, 4096}}) {
      for (const Epilogue epilogue : {Epilogue::kActivation, Epilogue::kFloat, Epilogue::kGated}) {
        const GemmShape shape = shape_of(static_cast<Packing>(packing), rows, columns, epilogue == Epilogue::kGated);
        for (const int tokens : {5, 33, 177, 8192}) expect_all_plans_run({shape, tokens, epilogue});
      }
    }
  }
}

TEST(WgmmaPlan, AGatedMatrixOfTheUsualSizeFillsTheCardInWholeRounds) {
  for (const Packing packing : {Packing::kNativeFp8, Packing::kNvfp4}) {
    for (const int tokens : {32, 64, 128, 256}) {
      const WgmmaPlan plan = plan_wgmma_gemm({shape_of(packing, 24576, 4096, true), tokens, Epilogue::kGated}, kHopper);
      const int tiles = plan.items() * plan.tile.cluster();
      EXPECT_GT(tiles, 0.9 * round_up(tiles, kHopper.sms)) << packing_name(packing) << " m=" << tokens;
    }
  }
}

TEST(WgmmaPlan, LargeFp8StepsShareTheirLoads) {
  EXPECT_EQ(plan_wgmma_gemm({shape_of(Packing::kNativeFp8, 12288, 4096), 8192}, kHopper).tile.cluster(), 2);
}

TEST(WgmmaPlan, TheWidestFp8TileServesOnlyResultsThatItCanStage) {
  const GemmShape shape = shape_of(Packing::kNativeFp8, 4096, 12288);
  EXPECT_EQ(plan_wgmma_gemm({shape, 4096}, kHopper).tile.tokens, 256);
  for (const WgmmaProblem& problem :
       {WgmmaProblem{shape, 4096, Epilogue::kFloat}, WgmmaProblem{shape, 4096, Epilogue::kActivation, false}}) {
    for (const WgmmaPlan& plan : wgmma_plans(problem, kHopper)) EXPECT_LT(plan.tile.tokens, 256);
  }
}

TEST(WgmmaPlan, AThinSubmatrixRunsUnsplitBesideALargeOneButNotBesideASmallOne) {
  const auto beside = [](int rows, int columns, int tokens) {
    const WgmmaPlan other = plan_wgmma_gemm({shape_of(Packing::kNativeFp8, rows, columns), tokens}, kHopper);
    return plan_beside({shape_of(Packing::kBf16, 64, columns), tokens}, other, kHopper);
  };
  for (const int tokens : {17, 64, 256, 8192}) {
    EXPECT_EQ(beside(12288, 4096, tokens).value_or(WgmmaPlan{.splits = 0}).splits, 1) << tokens;
  }
  EXPECT_FALSE(beside(64, 16384, 17).has_value());
}

}  // namespace
}  // namespace lockstep::cuda
