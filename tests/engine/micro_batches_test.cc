#include "model/pipeline/micro_batches.h"

#include <gmock/gmock.h>

#include <random>

namespace lockstep {
namespace {

using testing::ElementsAre;

Step step_of(const std::vector<int>& lengths) {
  Step step;
  for (const int rows : lengths) {
    const auto first = static_cast<int>(step.tokens.size());
    step.sequences.push_back({.first_row = first,
                              .rows = rows,
                              .position = 100,
                              .state_slot = static_cast<int>(step.sequences.size()),
                              .tentative = std::min(rows - 1, kMaxTentative),
                              .kept = 2});
    for (int row = first; row < first + rows; ++row) step.tokens.push_back(row);
  }
  return step;
}

std::vector<int> sizes(const Step& step, int count) {
  std::vector<int> rows;
  for (const MicroBatch& batch : cut_step(step, count, 256)) rows.push_back(static_cast<int>(batch.step.tokens.size()));
  return rows;
}

TEST(MicroBatches, OnlyStepsThatGainAreCut) {
  const auto count = [](const std::vector<int>& lengths, bool overlaps) {
    return count_micro_batches(step_of(lengths), 4, 256, overlaps);
  };
  EXPECT_EQ(count({1}, true), 1);
  EXPECT_EQ(count({500}, true), 1);
  EXPECT_EQ(count({2048}, false), 4);
  EXPECT_EQ(count(std::vector(32, 1), true), 2);
  EXPECT_EQ(count(std::vector(64, 4), false), 1);
}

TEST(MicroBatches, AreEvenAndKeepAnImageWhole) {
  EXPECT_THAT(sizes(step_of({2048}), 4), ElementsAre(512, 512, 512, 512));
  EXPECT_THAT(sizes(step_of(std::vector(66, 1)), 4), ElementsAre(17, 17, 16, 16));
  Step step = step_of({1, 1, 1022});
  EXPECT_THAT(sizes(step, 2), ElementsAre(512, 512));
  step.embedded_rows = {600};
  EXPECT_THAT(sizes(step, 2), ElementsAre(2, 1022));
}

TEST(MicroBatches, HoldEveryRowOnceAndContinueEachSequenceWhereItStopped) {
  std::mt19937 random(1);
  for (int round = 0; round < 500; ++round) {
    std::vector<int> lengths(1 + random() % 12);
    for (int& rows : lengths) rows = static_cast<int>(1 + random() % (random() % 3 == 0 ? 90 : 7));
    const Step whole = step_of(lengths);
    const auto count = static_cast<int>(1 + random() % 8);
    const std::vector<MicroBatch> batches = cut_step(whole, count, 16);
    ASSERT_LE(batches.size(), count);
    std::vector<TokenId> tokens;
    for (const MicroBatch& batch : batches) {
      ASSERT_EQ(batch.first_row, tokens.size());
      tokens.insert(tokens.end(), batch.step.tokens.begin(), batch.step.tokens.end());
      int next_row = 0;
      for (const StepSequence& piece : batch.step.sequences) {
        const StepSequence& sequence = whole.sequences[piece.state_slot];
        const int skipped = batch.first_row + piece.first_row - sequence.first_row;
        ASSERT_EQ(piece.first_row, std::exchange(next_row, next_row + piece.rows));
        ASSERT_EQ(piece.position, sequence.position + skipped);
        ASSERT_EQ(piece.kept, skipped == 0 ? sequence.kept : 0);
        ASSERT_EQ(piece.tentative, skipped + piece.rows == sequence.rows ? sequence.tentative : 0);
        ASSERT_LT(piece.tentative, piece.rows);
      }
      ASSERT_EQ(next_row, batch.step.tokens.size());
    }
    ASSERT_EQ(tokens, whole.tokens);
  }
}

}  // namespace
}  // namespace lockstep
