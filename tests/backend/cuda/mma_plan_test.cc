// The plans of the mma.sync GEMM. These run without a GPU.
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <set>
#include <tuple>
#include <utility>

#include "backend/cuda/gemm/mma/plan.h"
#include "backend/cuda/gpus.h"
#include "backend/cuda/moe/plan.h"
#include "base/integers.h"

namespace lockstep::cuda {
namespace {

GemmShape shape_of(Packing packing, int rows, int columns) {
  const int row_tiles = ceil_div(rows, kTileRows);
  return {packing, row_tiles, columns / kTileCols, choose_k_parts(row_tiles, columns / kTileCols, false)};
}

void expect_launchable(const MmaPlan& plan, const GemmShape& shape, const GpuFeatures& features) {
  const MmaTile& tile = kMmaTiles.at(plan.tile);
  EXPECT_GE(plan.stages, 2);
  EXPECT_GE(plan.stage_bytes, 2 * tile.tokens * kTileCols + tile.row_tiles() * weight_tile_bytes(shape.packing));
  // The swizzle of the inputs is the same in every stage.
  EXPECT_EQ(plan.stage_bytes % 128, 0);
  EXPECT_GT(plan.blocks, 0);
  // A persistent block that had to wait for a free SM would run all its items late.
  EXPECT_LE(ceil_div(plan.blocks, features.sms) * (plan.stages * plan.stage_bytes + kReservedBytesPerBlock),
            features.shared_bytes + kReservedBytesPerBlock);
  EXPECT_GE(plan.row_blocks * tile.row_tiles(), shape.row_tiles);
}

// Split-K parts may be summed side by side or in turn, but never cut elsewhere.
void expect_sums_fit(const MmaPlan& plan, const GemmShape& shape, int tokens) {
  const MmaTile& tile = kMmaTiles.at(plan.tile);
  EXPECT_TRUE(plan.splits == 1 || plan.splits == shape.k_parts);
  const int64_t planes = int64_t{plan.splits} * tokens * shape.row_tiles;
  const int64_t totals = int64_t{plan.blocks} * tile.tokens * tile.row_tiles();
  EXPECT_LE((plan.splits > 1 ? planes : totals) * kTileRows * 4, kPartialsBytes);
  EXPECT_GE(plan.token_tiles * tile.tokens, tokens);
}

TEST(MmaPlan, FitsEveryCardInEveryPacking) {
  for (const GpuFeatures& features : real_cards({rtx50(1)})) {
    for (int packing = 0; packing < static_cast<int>(Packing::kNativeFp8); ++packing) {
      for (const auto& [rows, columns] :
           {std::pair{1, 64}, {257, 2048}, {4096, 12288}, {12352, 4096}, {248320, 4096}}) {
        const GemmShape shape = shape_of(static_cast<Packing>(packing), rows, columns);
        SCOPED_TRACE(testing::Message() << packing_name(shape.packing) << " " << rows << " sms=" << features.sms);
        for (const int tokens : {17, 177, 8192}) {
          for (const MmaPlan& plan : mma_plans(shape, tokens, Epilogue::kActivation, features)) {
            expect_launchable(plan, shape, features);
            expect_sums_fit(plan, shape, tokens);
          }
        }
        for (const int tokens : {0, 64, 4096}) {
          expect_launchable(plan_grouped_mma(shape, grouped_mma_tile(tokens), features), shape, features);
        }
      }
    }
  }
}

TEST(MmaPlan, HasOneItemForEachTileAndSplitInBandsOfAnySize) {
  for (const int tokens : {17, 2048, 2049, 4500}) {
    for (const MmaPlan& plan : mma_plans(shape_of(Packing::kNvfp4, 600, 2048), tokens, Epilogue::kFloat, kRtx5090)) {
      const int items = plan.token_tiles * plan.row_blocks * plan.splits;
      std::set<std::tuple<int, int, int>> seen;
      for (int index = 0; index < items; ++index) {
        const auto [token_tile, row_block, split] = place_of_item(plan, index);
        if (token_tile < plan.token_tiles && row_block < plan.row_blocks && split < plan.splits) {
          seen.emplace(token_tile, row_block, split);
        }
      }
      EXPECT_EQ(std::ssize(seen), items);
    }
  }
}

TEST(MmaPlan, ExpandsWeightsOnceForManyTokensAndSplitsForFew) {
  const GemmShape down = shape_of(Packing::kNvfp4, 4096, 12288);
  for (const GpuFeatures& features : {portable(kHopper), kRtx3060, kRtx4090}) {
    const MmaPlan prefill = plan_mma(down, 2048, Epilogue::kAddToResidual, features);
    EXPECT_EQ(kMmaTiles.at(prefill.tile).tokens, 128);
    EXPECT_EQ(prefill.splits, 1);
  }
  const MmaPlan decode = plan_mma(down, 32, Epilogue::kAddToResidual, kRtx5090);
  EXPECT_EQ(decode.splits, down.k_parts);
  EXPECT_GE(decode.blocks, kRtx5090.sms);
}

TEST(MmaPlan, HasNoTileSmallerThanTheWorkspaceOfExpertsExpects) {
  EXPECT_GE(std::ranges::min(kMmaTiles, {}, &MmaTile::tokens).tokens, kLeastTileTokens);
}

}  // namespace
}  // namespace lockstep::cuda
