#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <set>

#include "backend/cuda/gpus.h"
#include "backend/cuda/mla/plan.h"
#include "base/error.h"

namespace lockstep::cuda {
namespace {

constexpr LatentGeometry kDense{32};
constexpr LatentGeometry kSparse{64, 32, 512};

// Each sequence is a position and a number of rows.
Step step_of(const std::vector<std::pair<int, int>>& sequences) {
  Step step;
  for (const auto& [position, rows] : sequences) {
    step.sequences.push_back({static_cast<int>(step.tokens.size()), rows, position});
    step.tokens.resize(step.tokens.size() + rows);
    step.pages.resize(std::max<size_t>(step.pages.size(), ceil_div(position + rows, kPageTokens)));
  }
  return step;
}

int keys_of(const LatentGeometry& geometry, int position) {
  const int seen = position + 1;
  return geometry.index_heads == 0 ? seen : std::min(seen, geometry.chosen * kPoolTokens + seen % kPoolTokens);
}

void expect_every_key_once(const LatentWork& work, const LatentGeometry& geometry) {
  std::vector<int> keys(work.tokens.size() * geometry.heads);
  for (const auto& round : work.attention_rounds) {
    std::set<int> partial_rows;
    for (const LatentItem& item : round.items) {
      ASSERT_LE(item.rows, work.tile_rows);
      ASSERT_TRUE(item.first_key == 0 || mla_split_end(item.first_key - 1) == item.first_key);
      for (int row = 0; row < item.rows; ++row) {
        const int token = (item.first_head + row) / geometry.heads;
        keys.at(item.first_row * geometry.heads + item.first_head + row) +=
            std::max(0, std::min(item.end_key, item.visible + token) - item.first_key);
      }
      if (item.parts == 1) continue;
      ASSERT_LE(item.end_key, mla_split_end(item.first_key));
      ASSERT_TRUE(partial_rows.insert(item.first_partial_row).second);
      ASSERT_LE(int64_t{4} * kPartialLatentFloats * (item.first_partial_row + item.rows), kPartialsBytes);
    }
    for (const LatentItem& tile : round.finishes) {
      for (int part = 0; part < tile.parts; ++part)
        ASSERT_EQ(partial_rows.erase(tile.first_partial_row + part * tile.rows), 1);
    }
    EXPECT_TRUE(partial_rows.empty());
  }
  for (size_t i = 0; i < keys.size(); ++i) {
    ASSERT_EQ(keys[i], keys_of(geometry, work.tokens[i / geometry.heads].position)) << "row " << i;
  }
}

void expect_every_pool_once(const LatentWork& work, const LatentGeometry& geometry) {
  std::vector<int> choices(work.tokens.size());
  for (const auto& round : work.index_rounds) {
    std::map<int, int> pools_from;
    for (const IndexItem& item : round.items) {
      ASSERT_LE(item.tokens * round_up(geometry.index_heads, kIndexHeadGroup), kIndexTileHeads);
      ASSERT_LE(4 * (item.first_score + int64_t{item.tokens} * item.score_stride), kPartialsBytes);
      for (int i = 0; i < item.tokens; ++i)
        pools_from[item.first_score + i * item.score_stride] += item.end_pool - item.first_pool;
    }
    int next_free = 0;
    for (const IndexChoice& choice : round.finishes) {
      ++choices.at(choice.row);
      ASSERT_GE(pools_from.at(choice.first_score), choice.tokens_seen / kPoolTokens);
      ASSERT_GE(choice.first_score, next_free);
      next_free = choice.first_score + pools_from.at(choice.first_score);
    }
  }
  for (size_t row = 0; row < choices.size(); ++row) {
    const int position = work.tokens[row].position;
    ASSERT_EQ(choices[row], keys_of(geometry, position) <= position ? 1 : 0) << "row " << row;
  }
}

TEST(MlaPlan, CoversEveryRowWithinThePartialsBuffer) {
  const std::vector<Step> steps = {step_of({{0, 1}}), step_of({{2047, 7}}), step_of({{1900, 300}, {70000, 1}, {3, 2}}),
                                   step_of(std::vector(40, std::pair(131071, 1))), step_of({{(1 << 20) - 2048, 2048}})};
  for (const GpuFeatures& features : real_cards()) {
    for (const LatentGeometry& geometry : {kDense, kSparse, LatentGeometry{70, 3, 8}, LatentGeometry{3}}) {
      for (const Step& step : steps) {
        const LatentWork work = plan_latent(step, geometry, features);
        expect_every_key_once(work, geometry);
        expect_every_pool_once(work, geometry);
      }
    }
  }
}

TEST(MlaPlan, SpreadsLongContextsThatThePartialsBufferCannotHoldAtOnce) {
  const LatentWork work = plan_latent(step_of(std::vector(40, std::pair(131071, 1))), kDense, kHopper);
  EXPECT_GT(work.attention_rounds.size(), 1);
  for (const auto& round : work.attention_rounds) {
    for (const LatentItem& item : round.items) ASSERT_GT(item.parts, 1);
  }
}

TEST(MlaPlan, DecodesInFewLayouts) {
  for (const LatentGeometry& geometry : {kDense, kSparse}) {
    std::set<std::vector<int>> layouts;
    for (int position = 0; position < 131072; position += 61) {
      std::vector<int32_t> words;
      std::vector<int> layout;
      append_latent(words, step_of({{position, 1}}), geometry, kHopper).add_layout(layout);
      layouts.insert(layout);
    }
    EXPECT_LE(layouts.size(), 20);
  }
}

TEST(MlaPlan, NamesTheSizeThatItCannotRun) {
  const auto refusal_of = [](const LatentShape& shape) { return [shape] { check_shape(shape); }; };
  using testing::HasSubstr;
  using testing::ThrowsMessage;
  EXPECT_THAT(refusal_of({32, 256, 128, 64, 128}), ThrowsMessage<Error>(HasSubstr("not 256")));
  EXPECT_THAT(refusal_of({64, 512, 256, 0, 256, 1, {32, 128, 16, 512}}), ThrowsMessage<Error>(HasSubstr("512 of 16")));
  EXPECT_NO_THROW(check_shape({64, 512, 256, 0, 256, 1, {32, 128, 4, 512}}));
}

}  // namespace
}  // namespace lockstep::cuda
