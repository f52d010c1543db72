#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <numeric>

#include "backend/cuda/lora/plan.h"
#include "formats/scalars.h"

namespace lockstep::cuda {
namespace {

Step step_of(const std::vector<std::pair<int, int>>& rows_and_adapters) {
  Step step;
  for (const auto& [rows, adapter] : rows_and_adapters) {
    step.sequences.push_back({.first_row = static_cast<int>(step.tokens.size()), .rows = rows, .adapter = adapter});
    step.tokens.resize(step.tokens.size() + rows);
  }
  return step;
}

TEST(LoraPlan, AStepWithoutAdaptersHasNoTiles) { EXPECT_TRUE(plan_lora_tiles(step_of({{5, 0}, {40, 0}})).empty()); }

TEST(LoraPlan, EveryRowLiesInOneTileOfItsAdapterAndTheWorkspaceHoldsThem) {
  const Step step = step_of({{1, 2}, {17, 0}, {3, 1}, {16, 2}, {14, 1}});
  const std::vector<LoraTile> tiles = plan_lora_tiles(step);
  std::vector<int> adapters(step.tokens.size(), -1);
  for (const LoraTile& tile : tiles) {
    // The kernels skip the second half of a tile if its first row is padding.
    EXPECT_TRUE(std::ranges::is_partitioned(tile.rows, [](int row) { return row >= 0; }));
    for (const int row : tile.rows) {
      if (row < 0) continue;
      EXPECT_EQ(std::exchange(adapters.at(row), tile.adapter), -1);
    }
  }
  for (const StepSequence& sequence : step.sequences) {
    EXPECT_EQ(
        std::count(&adapters[sequence.first_row], &adapters[sequence.first_row] + sequence.rows, sequence.adapter),
        sequence.rows);
  }
  ASSERT_EQ(tiles.size(), 6U);
  const LoraWorkspace workspace = plan_lora_workspace({2, 16, 64, {64}}, static_cast<int>(step.tokens.size()));
  EXPECT_GE(workspace.bytes - workspace.low, std::ssize(tiles) * kLoraTokens * kRankTile * 4);
}

TEST(LoraPlan, TheOrderOfSummationDoesNotDependOnTheRoom) {
  EXPECT_EQ(plan_lora_layout({1, 1, 12288, {4096}}).k_parts, plan_lora_layout({256, 512, 12288, {4096}}).k_parts);
}

// Reads b back as mma.sync's B operand: lane 4 g + t holds rows 2 t, 2 t + 1, 2 t + 8 and 2 t + 9 of column g. The sums
// of lane t are columns 2 t and 2 t + 1 of both MMAs, which the kernel takes for outputs 4 t to 4 t + 3.
TEST(LoraPlan, APartThatStartsInsideAStripIsPackedAsOperands) {
  constexpr int kFirst = 70;
  constexpr int kRows = 9;
  constexpr int kRank = 18;
  const AdapterShape shape{1, 32, 64, {kFirst, kRows}};
  const std::vector<float> a(size_t{kRank} * 64, 1);
  std::vector<float> b(size_t{kRows} * kRank);
  std::iota(b.begin(), b.end(), 1);
  const std::vector<uint8_t> slot = pack_updates(shape, std::vector<LowRankUpdate>{{}, {kRank, 1, a, b}});
  const UpdatePlace place = plan_lora_layout(shape).places[1];
  ASSERT_EQ(std::pair(place.first_strip, place.strips), std::pair(1, 1));
  for (int index = 0; index < 2 * kStripBytes / 2; ++index) {
    const int lane = index / 8 % 32;
    const int column = lane / 4;
    const int output = kStripOutputs + index / 256 % 4 * 16 + column / 2 * 4 + index / 4 % 2 * 2 + column % 2;
    const int rank = index / 1024 * 16 + lane % 4 * 2 + index / 2 % 2 * 8 + index % 2;
    const bool is_own = output >= kFirst && output < kFirst + kRows && rank < kRank;
    uint16_t stored = 0;
    std::memcpy(&stored, &slot.at(place.b + int64_t{2} * index), 2);
    ASSERT_EQ(stored, float_to_bf16(is_own ? b[(output - kFirst) * kRank + rank] : 0)) << "at " << index;
  }
}

}  // namespace
}  // namespace lockstep::cuda
