// Launch plans are pure functions, so these run without a GPU.
#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <vector>

#include "backend/cuda/gemm/gemv_plan.h"
#include "backend/cuda/gpus.h"
#include "backend/cuda/moe/plan.h"

namespace lockstep::cuda {
namespace {

const std::vector<GpuFeatures> kGpus = real_cards({hopper(66)});

std::vector<Packing> all_packings() {
  std::vector<Packing> packings;
  for (int i = 0; i < static_cast<int>(Packing::kNativeFp8); ++i) packings.push_back(static_cast<Packing>(i));
  return packings;
}

FusedGemvPlan plan_gemv(const std::vector<GemmShape>& shapes, int tokens, const GpuFeatures& features) {
  return plan_fused_gemv(shapes, tokens, features.sms, features);
}

void expect_inputs_fit(const GemvPlan& matrix, const GemvMemory& memory) {
  EXPECT_LE(matrix.input_stage_bytes, memory.input_slot_bytes);
  EXPECT_LE(memory.inputs_offset + memory.slots * memory.input_slot_bytes, memory.ring_offset);
  // The swizzle is the same in every slot.
  EXPECT_EQ((memory.inputs_offset | memory.input_slot_bytes) % 1024, 0);
}

void expect_whole_input_fits(const GemvPlan& matrix, const GemvMemory& memory, const GemmShape& shape, int tokens) {
  const int row_bytes = 2 * shape.k_tiles * kTileCols;
  EXPECT_EQ(matrix.traders, 1);
  EXPECT_EQ(matrix.steps * matrix.stage_tiles * shape.k_parts, shape.k_tiles);
  EXPECT_GE(matrix.input_row_bytes, row_bytes);
  // The rows of an ldmatrix lie in different banks.
  EXPECT_TRUE(tokens == 1 || matrix.input_row_bytes % 32 == 16);
  EXPECT_LE(memory.inputs_offset + tokens * matrix.input_row_bytes, memory.codebook_offset);
}

void expect_codebook_fits(const GemvPlan& matrix, const GemvMemory& memory, Packing packing) {
  const CodebookShape codebook = codebook_shape(packing);
  EXPECT_EQ(codebook.entries == 0, includes(kWithoutCodebooks, only(packing)));
  EXPECT_EQ(std::popcount(static_cast<unsigned>(matrix.codebook_stride)), codebook.entries > 0 ? 1 : 0);
  EXPECT_GE(matrix.codebook_stride, codebook.entry_bytes);
  EXPECT_LE(matrix.codebook_stride, kBankRowBytes);
  EXPECT_EQ(memory.codebook_offset % kBankRowBytes, 0);
  EXPECT_LE(memory.codebook_offset + codebook.entries * matrix.codebook_stride, memory.ring_offset);
}

void expect_gemv_fits(const std::vector<GemmShape>& shapes, int tokens, const GpuFeatures& features) {
  const auto [keeps_inputs, memory, matrices] = plan_gemv(shapes, tokens, features);
  for (size_t index = 0; index < shapes.size(); ++index) {
    const GemvPlan& matrix = matrices[index];
    EXPECT_GE(matrix.items * matrix.block_row_tiles, shapes[index].row_tiles);
    EXPECT_GE(matrix.idle_warps, 0);
    for (int warp = 0; warp < kMmaWarps; ++warp)
      EXPECT_EQ(warp * matrix.warp_to_tile >> 8, warp / shapes[index].k_parts);
    EXPECT_LE(matrix.stage_bytes, memory.slot_bytes);
    EXPECT_GE(matrix.in_flight, 1);
    EXPECT_LE(matrix.in_flight, memory.slots);
    if (keeps_inputs) {
      expect_whole_input_fits(matrix, memory, shapes[index], tokens);
      expect_codebook_fits(matrix, memory, shapes[index].packing);
    } else {
      expect_inputs_fit(matrix, memory);
    }
    EXPECT_EQ(matrix.traders * matrix.block_parts, shapes[index].k_parts);
    EXPECT_EQ(matrix.items % matrix.traders, 0);
    EXPECT_TRUE(matrix.traders == 1 || matrix.items <= features.sms);
  }
  EXPECT_GE(memory.slots, features.has(kWgmma) ? 2 : 1);
  EXPECT_EQ((memory.ring_offset | memory.slot_bytes) % 128, 0);
  EXPECT_LE(memory.ring_offset + memory.slots * memory.slot_bytes, memory.shared_bytes);
  EXPECT_LE(memory.shared_bytes, features.shared_bytes - (features.has(kWgmma) ? kMixerSharedBytes : 0));
}

TEST(GemvPlan, CoversEveryOutputAndKeepsTheSplitKParts) {
  for (const Packing packing : all_packings()) {
    for (const auto& [row_tiles, k_tiles] : {std::pair{1, 1}, {9, 3}, {17, 32}, {256, 192}, {772, 64}, {15520, 64}}) {
      const GemmShape shape{packing, row_tiles, k_tiles, choose_k_parts(row_tiles, k_tiles, false)};
      ASSERT_EQ(k_tiles % shape.k_parts, 0);
      for (const GpuFeatures& features : kGpus) {
        for (int tokens = 1; tokens <= kGemvTokens; ++tokens) expect_gemv_fits({shape}, tokens, features);
      }
    }
  }
}

TEST(GemvPlan, FitsTheLargestStagesAndTheLargestInputsInOneLaunch) {
  for (const Packing packing : all_packings()) {
    for (const GpuFeatures& features : kGpus) {
      for (int tokens = 1; tokens <= kGemvTokens; ++tokens) {
        expect_gemv_fits({{Packing::kBf16, 1536, 64, 1}, {packing, 128, 64, kMaxKParts}}, tokens, features);
      }
    }
  }
}

TEST(GemvPlan, GivesFewTokensTheirOwnKernelIfEveryInputFitsInWholeStages) {
  const GemmShape down{Packing::kNvfp4, 256, 192, 6};
  EXPECT_TRUE(plan_gemv({down, {Packing::kInt4, 336, 336, 4}}, 1, kHopper).keeps_inputs);
  EXPECT_TRUE(plan_gemv({down}, 2, kHopper).keeps_inputs);
  EXPECT_FALSE(plan_gemv({{Packing::kNvfp4, 256, 16, 4}}, kFewTokens + 1, kHopper).keeps_inputs);
  for (const GemmShape& other :
       {GemmShape{Packing::kNvfp4, 256, 9, 1}, {Packing::kBf16, 256, 1024, 4}, {Packing::kNativeFp8, 256, 64, 1}}) {
    EXPECT_FALSE(plan_gemv({down, other}, 1, kHopper).keeps_inputs);
  }
}

TEST(GemvPlan, GivesUpCopiesOfACodebookBeforeTheKernelForFewTokens) {
  const std::vector<GemmShape> down = {{Packing::kIQ2_XS, 256, 192, 6}};
  const FusedGemvPlan roomy = plan_gemv(down, 1, kHopper);
  const FusedGemvPlan cramped = plan_gemv(down, kFewTokens, kHopper);
  EXPECT_TRUE(roomy.keeps_inputs && cramped.keeps_inputs);
  EXPECT_EQ(roomy.matrices[0].codebook_stride, kBankRowBytes);
  EXPECT_LT(cramped.matrices[0].codebook_stride, kBankRowBytes);
}

TEST(GemvPlan, KeepsEverySchedulerEquallyBusyInALongMatrix) {
  EXPECT_EQ(plan_gemv({{Packing::kNvfp4, 15520, 64, 1}}, 1, kHopper).matrices[0].block_row_tiles, kMmaWarps);
}

TEST(GemvPlan, TradesSumsForManyTokensIfEveryBlockIsResident) {
  const std::vector<GemmShape> down = {{Packing::kNvfp4, 256, 192, 6}};
  EXPECT_EQ(plan_gemv(down, 1, kHopper).matrices[0].traders, 1);
  EXPECT_EQ(plan_gemv(down, kGemvTokens, kHopper).matrices[0].traders, 6);
  EXPECT_EQ(plan_fused_gemv(down, kGemvTokens, kHopper.sms - 1, kHopper).matrices[0].traders, 1);
}

TEST(GemmPlan, SplitsOnlyMatricesTooShortToFillTheCard) {
  EXPECT_GT(choose_k_parts(256, 192, false), 1);
  EXPECT_EQ(choose_k_parts(15520, 64, false), 1);
  EXPECT_EQ(choose_k_parts(256, 192, true), 1);
}

TEST(GemmPlan, RunsTheShortMatricesOfGemmaInOneRound) {
  for (const auto& [rows, columns] : {std::pair{5376, 21504}, {5376, 8192}, {2816, 4096}, {2816, 2112}}) {
    const int row_tiles = rows / kTileRows;
    const int k_tiles = columns / kTileCols;
    const GemmShape shape{Packing::kInt4, row_tiles, k_tiles, choose_k_parts(row_tiles, k_tiles, false)};
    EXPECT_GE(shape.k_parts, 3);
    EXPECT_LE(plan_gemv({shape}, 1, kHopper).matrices[0].items, kHopper.sms);
    for (const GpuFeatures& features : kGpus) expect_gemv_fits({shape}, kGemvTokens, features);
  }
}

TEST(ExpertPlan, TheWorkspaceGrowsWithTokensAndHoldsEveryTile) {
  const ExpertShape shape{.experts = 256, .active = 8, .width = 512, .shared_width = 5632};
  int64_t previous = 0;
  for (int tokens = 1; tokens <= 4096; tokens += 1 + tokens / 4) {
    const ExpertWorkspace offsets = plan_expert_workspace(shape, 2048, tokens);
    EXPECT_GE(offsets.bytes, previous);
    previous = offsets.bytes;
    // At worst every expert that is reached has one token in its last tile.
    const int choices = tokens * shape.active;
    const int reached = std::min(choices, shape.experts);
    const int64_t tiles = reached + (choices - reached) / kLeastTileTokens;
    EXPECT_GE(offsets.lists - offsets.tiles, tiles * int64_t{sizeof(ExpertTile)});
    EXPECT_GE(offsets.token_scales - offsets.progress, 4 * (1 + tiles + ceil_div(tokens, kLeastTileTokens)));
  }
}

}  // namespace
}  // namespace lockstep::cuda
