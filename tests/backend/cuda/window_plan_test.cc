#include <gtest/gtest.h>

#include <map>
#include <numeric>
#include <random>

#include "backend/cuda/attention/plan.h"
#include "backend/cuda/gpus.h"

namespace lockstep::cuda {
namespace {

constexpr int kStaging = -1;

// Follows a plan as the kernels would, and remembers which position each place in memory holds.
class Memory {
 public:
  explicit Memory(int window) : window_(window) {}

  void run(const Step& step) {
    const AttentionWork work = plan_attention(step, {2, 1, 64, window_}, kHopper);
    std::erase_if(held_, [](const auto& entry) { return entry.first.first == kStaging; });
    std::vector<int> seen(step.tokens.size());
    for (const AttentionToken& token : work.prefill_tokens) write(token.home, token.position);
    for (const AttentionItem& item : work.prefill_items) read(item, seen);
    for (const auto& [place, position] : held_) {
      if (place.first == kStaging) {
        ASSERT_LT(place.second, most_staged_blocks(static_cast<int>(seen.size())) * kPageTokens);
      }
    }
    for (const AttentionToken& token : work.kept_tokens) write(token.home, token.position);
    for (const AttentionItem& item : work.decode_items) {
      for (int at = std::max(item.first_key, item.run_position); at < item.end_key; ++at) write(item.home, at);
    }
    for (const AttentionItem& item : work.decode_items) read(item, seen);
    for (const StepSequence& sequence : step.sequences) {
      for (int i = 0; i < sequence.rows; ++i) {
        ASSERT_EQ(seen[sequence.first_row + i], std::min(window_, sequence.position + i + 1));
      }
    }
  }

 private:
  using Place = std::pair<int, int>;  // a slot or kStaging, and a token in it

  Place place_of(KeyHome home, int position) const {
    const int staged = position / kPageTokens - home.first_staged_block;
    if (staged < 0) return {home.entry, position % (ring_blocks(window_) * kPageTokens)};
    return {kStaging, (home.staging_place + staged) * kPageTokens + position % kPageTokens};
  }

  void write(KeyHome home, int position) { held_[place_of(home, position)] = {home.entry, position}; }

  void read(const AttentionItem& item, std::vector<int>& seen) const {
    if (item.part > 0) {
      ASSERT_EQ(item.split_end(item.first_key - 1), item.first_key);
    }
    for (int key = item.first_key; key < round_up(item.end_key, kPageTokens); ++key) {
      const Place place = place_of(item.home, key);
      const auto found = held_.find(place);
      ASSERT_TRUE(place.first != kStaging || found != held_.end()) << "staging holds anything at " << key;
      for (int i = 0; i < item.tokens; ++i) {
        if (key > item.position + i || key <= item.position + i - window_) continue;
        ASSERT_TRUE(found != held_.end());
        ASSERT_EQ(found->second, std::pair(item.home.entry, key));
        ++seen[item.first_row + i];
      }
    }
  }

  int window_;
  std::map<Place, std::pair<int, int>> held_;
};

TEST(WindowPlan, KeepsEveryVisibleKeyThroughPrefillAndDraftsTakenBack) {
  constexpr std::array kRuns = {1, 1, 7, 8, 9, 63, 64, 65, 66, 90, 127, 128, 129, 700};
  std::mt19937 random(1);
  const auto below = [&](size_t count) { return static_cast<int>(random() % count); };
  for (const int window : {1, 2, 40, 64, 65, 66, 123, 300}) {
    Memory memory(window);
    std::array<int, 3> positions{};
    for (int round = 0; round < 60; ++round) {
      Step step;
      for (int slot = 0; slot < std::ssize(positions); ++slot) {
        const int rows = kRuns.at(below(kRuns.size()));
        step.sequences.push_back({static_cast<int>(step.tokens.size()), rows, positions.at(slot), 0, slot});
        step.tokens.resize(step.tokens.size() + rows);
        positions.at(slot) += rows - below(2) * std::min(rows - 1, kMaxTentative);
      }
      ASSERT_NO_FATAL_FAILURE(memory.run(step)) << "window " << window << ", round " << round;
    }
  }
}

TEST(WindowPlan, CostsTheSameAtAnyDepth) {
  const auto items_at = [](int position) {
    const Step step{.tokens = {0}, .sequences = {{.rows = 1, .position = position}}};
    std::vector<int> lengths;
    for (const AttentionItem& item : plan_attention(step, {2, 16, 256, 1024}, kHopper).decode_items) {
      if (item.tokens > 0) lengths.push_back(item.end_key - item.first_key);
    }
    return lengths;
  };
  const std::vector<int> early = items_at(2048 + 100);
  EXPECT_EQ(std::accumulate(early.begin(), early.end(), 0), 1024 + 37);
  EXPECT_EQ(items_at(131072 + 2048 + 100), early);
}

}  // namespace
}  // namespace lockstep::cuda
