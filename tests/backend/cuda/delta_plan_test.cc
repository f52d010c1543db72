#include <gtest/gtest.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "backend/cuda/delta/plan.h"
#include "backend/cuda/gpus.h"

namespace lockstep::cuda {
namespace {

constexpr DeltaShape kQwen{16, 32, 128};
constexpr DeltaShape kKimi{32, 32, 128, false, 128};

// A sequence's slot is its place in the list.
Step step_of(const std::vector<std::pair<int, int>>& positions_and_rows) {
  Step step;
  for (const auto& [position, rows] : positions_and_rows) {
    step.sequences.push_back({.first_row = static_cast<int>(step.tokens.size()),
                              .rows = rows,
                              .position = position,
                              .state_slot = static_cast<int>(step.sequences.size())});
    step.tokens.resize(step.tokens.size() + rows);
  }
  return step;
}

bool is_scanned(const DeltaRun& run) { return run.first_record >= 0; }

TEST(DeltaPlan, KeepsNoStateThatADraftMayTakeBack) {
  for (int position = 0; position < 3 * kDeltaChunk; ++position) {
    for (int tentative = 0; tentative <= kMaxTentative; ++tentative) {
      Step first = step_of({{position, 1 + tentative}});
      first.sequences[0].tentative = tentative;
      const DeltaRun run = plan_delta(first).runs.at(0);
      EXPECT_LE(run.new_boundary, position + 1);
      EXPECT_LE(run.end - run.new_boundary + kConvTaps - 1, kDeltaRingRows);
      for (int kept = 0; kept <= tentative; ++kept) {
        Step second = step_of({{position + 1 + kept, 1}});
        second.sequences[0].kept = kept;
        const DeltaRun next = plan_delta(second).runs.at(0);
        EXPECT_EQ(next.old_boundary, run.new_boundary);
        EXPECT_LE(run.end - (next.position - (kConvTaps - 1)), kDeltaRecentRows);
      }
    }
  }
}

TEST(DeltaPlan, OrdersRunsByTheirWork) {
  const DeltaWork work = plan_delta(step_of({{20, 1}, {0, 100}, {31, 1}, {7, 32}, {5, 1000}, {40, 1}}));
  std::vector<int> slots;
  for (const DeltaRun& run : work.runs) slots.push_back(run.slot);
  EXPECT_EQ(slots, (std::vector{4, 1, 3, 2, 0, 5}));
  EXPECT_EQ(std::ranges::count_if(work.runs, is_scanned), 2);
}

TEST(DeltaPlan, GivesEachChunkOfAScannedRunOneRecordAndFitsTheWorkspace) {
  // Each of these short runs touches four chunks, so not all of them find room.
  std::vector<std::pair<int, int>> sequences(200, {15, 34});
  sequences.emplace_back(9, 500);
  const Step step = step_of(sequences);
  const DeltaWork work = plan_delta(step);
  EXPECT_LE(std::ssize(work.records), max_delta_records(static_cast<int>(step.tokens.size())));
  EXPECT_TRUE(std::ranges::is_partitioned(work.runs, is_scanned));
  EXPECT_EQ(work.runs.front().slot, 200);
  EXPECT_FALSE(is_scanned(work.runs.back()));
  int next = 0;
  for (const DeltaRun& run : work.runs) {
    if (!is_scanned(run)) break;
    EXPECT_EQ(run.first_record, next);
    for (int position = run.old_boundary; position < run.end; position += kDeltaChunk) {
      const DeltaRecord& record = work.records.at(next++);
      EXPECT_EQ(record.position, position);
      EXPECT_EQ(record.run.slot, run.slot);
    }
  }
  EXPECT_EQ(next, std::ssize(work.records));
}

TEST(DeltaPlan, FitsAScanIntoSharedMemory) {
  for (const DeltaShape& shape : {kQwen, kKimi}) {
    const auto bytes = [&](int runs, const GpuFeatures& features) {
      const int stages = plan_delta_stages(shape, runs, features);
      EXPECT_GE(stages, 3);
      return delta_scan_bytes(shape.has_channel_decay(), stages, delta_scan_blocks(features));
    };
    for (const GpuFeatures& gpu : real_cards()) {
      for (const int runs : {1, 64}) EXPECT_LE(bytes(runs, gpu), gpu.shared_bytes);
    }
    // On Hopper, two blocks share an SM only when there are more blocks than SMs.
    EXPECT_LE(2 * bytes(3, kHopper) + kReservedBytesPerBlock, kHopper.shared_bytes);
    EXPECT_GT(2 * bytes(2, kHopper) + kReservedBytesPerBlock, kHopper.shared_bytes);
    EXPECT_LE(bytes(2, kHopper), kHopper.shared_bytes);
  }
}

TEST(DeltaPlan, DecodesWithWideBlocksOnlyWhileTheyAreOneWave) {
  EXPECT_EQ(plan_delta_decode(kQwen, 4, false, kHopper).start, DecodeStart::kAllEarly);
  EXPECT_EQ(plan_delta_decode(kQwen, 5, false, kHopper).start, DecodeStart::kAfterGemm);
  EXPECT_EQ(plan_delta_decode(kQwen, 1, true, kHopper).start, DecodeStart::kBesideScan);
  EXPECT_TRUE(plan_delta_decode(kQwen, 8, false, kHopper).is_wide);
  EXPECT_FALSE(plan_delta_decode(kQwen, 9, false, kHopper).is_wide);
}

}  // namespace
}  // namespace lockstep::cuda
