#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <map>
#include <set>
#include <utility>
#include <vector>

#include "backend/cuda/attention/plan.h"
#include "backend/cuda/gpus.h"

namespace lockstep::cuda {
namespace {

using Runs = std::vector<std::pair<int, int>>;  // a position and the rows from it

constexpr AttentionGeometry kQwen{.group = 4, .kv_heads = 4, .head_size = 256};

Step step_of(const Runs& runs) {
  Step step;
  for (const auto& [position, rows] : runs) {
    step.sequences.push_back({.first_row = static_cast<int>(step.tokens.size()), .rows = rows, .position = position});
    step.tokens.resize(step.tokens.size() + rows);
  }
  return step;
}

int64_t live_items(const std::vector<AttentionItem>& items) {
  return std::ranges::count_if(items, [](const AttentionItem& item) { return item.tokens > 0; });
}

// The items that sum weighted values: all but those of a first pass.
std::vector<AttentionItem> summing_items(const AttentionWork& work) {
  std::vector<AttentionItem> items = work.prefill_items;
  items.insert(items.end(), work.value_items.begin(), work.value_items.end());
  for (const AttentionItem& item : work.decode_items) {
    if (item.first_record_byte == 0) items.push_back(item);
  }
  return items;
}

void expect_keys_once(const Step& step, const AttentionWork& work, const AttentionGeometry& geometry) {
  std::vector<int> keys(step.tokens.size());
  for (const AttentionItem& item : summing_items(work)) {
    EXPECT_EQ(item.first_key, item.part * item.split_keys);
    if (item.parts > 1 || item.first_record_byte != 0) {
      EXPECT_LE(item.end_key, item.split_end(item.first_key));
    }
    for (int i = 0; i < item.tokens; ++i) {
      ASSERT_EQ(item.split_keys, kv_split_keys(geometry, item.position + i));
      keys[item.first_row + i] += std::max(std::min(item.end_key, item.position + i + 1) - item.first_key, 0);
    }
  }
  for (const StepSequence& sequence : step.sequences) {
    for (int i = 0; i < sequence.rows; ++i) ASSERT_EQ(keys[sequence.first_row + i], sequence.position + i + 1);
  }
}

// For each place in the partials buffer that holds records: their end, their tile's first row, and their first key.
using Records = std::map<int64_t, std::array<int64_t, 3>>;

Records records_of(const std::vector<AttentionItem>& items, const AttentionGeometry& geometry) {
  Records records;
  for (const AttentionItem& item : items) {
    if (item.first_record_byte == 0) continue;
    const int bytes = geometry.kv_heads * weight_record_bytes(item.tokens * geometry.group);
    int64_t at = item.first_record_byte;
    for (int key = item.first_key; key < item.end_key; key += kPageTokens, at += bytes) {
      EXPECT_TRUE(records.insert({at, {at + bytes, item.first_row, key}}).second);
    }
  }
  return records;
}

void expect_records_handed_over(const AttentionWork& work, const AttentionGeometry& geometry) {
  const Records written = records_of(work.decode_items, geometry);
  EXPECT_EQ(written, records_of(work.value_items, geometry));
  int64_t used = 0;
  for (const auto& items : {work.decode_items, work.value_items}) {
    for (const AttentionItem& item : items) {
      const int64_t rows = item.first_partial_row + int64_t{item.parts} * item.tokens * geometry.group;
      if (item.parts > 1) used = std::max(used, 4 * rows * geometry.kv_heads * partial_row_floats(geometry.head_size));
    }
  }
  for (const auto& [first, record] : written) {
    ASSERT_GE(first, used);
    used = record[0];
  }
  EXPECT_LE(used, kPartialsBytes);
}

TEST(AttentionPlan, GivesEachTokenItsKeysOnceAndCutsSumsOnlyAtKvSplits) {
  Runs crowd(1023, {300, 1});
  crowd.emplace_back(262143, 1);
  const std::vector<Runs> steps = {{{0, 1}, {255, 4}, {40000, 1}, {9000, 7}, {4090, 12}, {300, 200}, {8100, 100}},
                                   {{2048, 1}},
                                   {{3070, 3}, {3001, 90}, {32767, 2}},
                                   {{30000, 1100}},
                                   Runs(4, {262136, 8}),
                                   crowd};
  for (const GpuFeatures& features : real_cards({hopper(66)})) {
    for (const AttentionGeometry& geometry : {kQwen, {8, 2, 256}, {7, 1, 64}, {8, 4, 512}}) {
      for (const Runs& runs : steps) {
        const Step step = step_of(runs);
        const AttentionWork work = plan_attention(step, geometry, features);
        expect_keys_once(step, work, geometry);
        expect_records_handed_over(work, geometry);
      }
    }
  }
}

TEST(AttentionPlan, SpreadsOneSequenceOverTheGpuInOneWave) {
  for (const int position : {1000, 2048, 2200, 4000}) {
    const AttentionWork work = plan_attention(step_of({{position, 1}}), kQwen, kHopper);
    EXPECT_FALSE(work.value_items.empty());
    EXPECT_GE(live_items(work.decode_items) * kQwen.kv_heads, kHopper.sms / 3);
    EXPECT_LE(live_items(work.decode_items) * kQwen.kv_heads, kHopper.sms);
  }
}

TEST(AttentionPlan, FitsTheFirstPassOfASmallBatchInOneWave) {
  for (int sequences = 2; sequences <= 16; ++sequences) {
    const AttentionWork work = plan_attention(step_of(Runs(sequences, {2050, 1})), kQwen, kHopper);
    EXPECT_FALSE(work.value_items.empty());
    EXPECT_LE(live_items(work.decode_items) * kQwen.kv_heads, 2 * kHopper.sms) << sequences;
  }
}

TEST(AttentionPlan, ClearsEachHandedSplitOnceAndHandsOverOnlyInASmallGrid) {
  const auto handed_parts = [](const std::vector<AttentionItem>& items) {
    std::vector<int> parts;
    for (const AttentionItem& item : items) {
      if (item.hands_over != 0) parts.push_back(item.part);
    }
    std::ranges::sort(parts);
    return parts;
  };
  const AttentionWork work = plan_attention(step_of({{7000, 1}}), kQwen, kHopper);
  EXPECT_EQ(handed_parts(work.value_items), (std::vector{0, 1, 2, 3}));
  EXPECT_EQ(handed_parts(work.decode_items), (std::vector{1, 2, 3}));
  for (const Runs& runs : {Runs(2, {7000, 1}), Runs{{2048, 1}}, Runs{{20000, 1}}}) {
    EXPECT_TRUE(handed_parts(plan_attention(step_of(runs), kQwen, kHopper).value_items).empty());
  }
}

TEST(AttentionPlan, DecodesALargeBatchInOnePass) {
  const AttentionWork work = plan_attention(step_of(Runs(1024, {1200, 1})), kQwen, kHopper);
  EXPECT_EQ(work.decode_items.size(), 1024U);
  EXPECT_TRUE(work.value_items.empty());
}

TEST(AttentionPlan, SplitsTheTilesOfANearlyEmptyLastWave) {
  // 35 tiles of four heads are eight blocks more than a wave.
  const AttentionWork work = plan_attention(step_of({{30000, 35 * 32}}), kQwen, kHopper);
  EXPECT_EQ(std::ranges::count(work.prefill_items, 1, &AttentionItem::parts), 33);
}

TEST(AttentionPlan, NeedsFewGraphsAsASequenceGrows) {
  std::set<std::vector<int>> layouts;
  for (int position = 0; position < 262144; position += kPageTokens) {
    std::vector<int32_t> words;
    std::vector<int> layout;
    append_attention(words, step_of({{position, 1}}), kQwen, kHopper).add_layout(layout);
    layouts.insert(layout);
  }
  EXPECT_LE(layouts.size(), 24U);
}

}  // namespace
}  // namespace lockstep::cuda
