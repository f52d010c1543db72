// The host describes every step for the GPU, so that must cost no more than the step's sequences and pages call for.
#include <gtest/gtest.h>

#include <algorithm>
#include <ctime>
#include <limits>

#include "backend/cuda/gpus.h"
#include "backend/cuda/runtime/step_descriptor.h"

namespace lockstep::cuda {
namespace {

// Each test compares sizes 16 times apart, so a cost that grew with the square would be far outside the bound.
constexpr double kMostGrowth = 4 * 16;

Step step_of(int sequences, int position, int rows) {
  Step step;
  for (int index = 0; index < sequences; ++index) {
    step.sequences.push_back({.first_row = index * rows,
                              .rows = rows,
                              .position = position,
                              .first_page = static_cast<int>(step.pages.size()),
                              .state_slot = index});
    step.tokens.resize(step.tokens.size() + rows);
    step.pages.resize(step.pages.size() + ceil_div(position + rows, kPageTokens));
    step.outputs.push_back({.row = (index + 1) * rows - 1});
  }
  return step;
}

// In processor time. The best of several leaves out other programs' share.
double cost_of(const Step& step) {
  const Geometries geometries{.attention = {{.group = 4, .kv_heads = 4, .head_size = 256},
                                            {.group = 2, .kv_heads = 8, .head_size = 128, .window = 1024}}};
  std::clock_t least = std::numeric_limits<std::clock_t>::max();
  for (int attempt = 0; attempt < 5; ++attempt) {
    const std::clock_t start = std::clock();
    for (int call = 0; call < 4; ++call) EXPECT_TRUE(make_step_descriptor(step, geometries, kHopper).has_pages);
    least = std::min(least, std::clock() - start);
  }
  return static_cast<double>(least);
}

TEST(DescriptorCost, GrowsNoFasterThanTheSequences) {
  for (const int rows : {1, 8}) {
    EXPECT_LT(cost_of(step_of(1024, 2000, rows)), kMostGrowth * cost_of(step_of(64, 2000, rows))) << rows << " rows";
  }
}

TEST(DescriptorCost, GrowsNoFasterThanTheContext) {
  EXPECT_LT(cost_of(step_of(16, 1 << 18, 1)), kMostGrowth * cost_of(step_of(16, 1 << 14, 1)));
  EXPECT_LT(cost_of(step_of(1, 1 << 18, 8192)), kMostGrowth * cost_of(step_of(1, 1 << 14, 8192)));
}

}  // namespace
}  // namespace lockstep::cuda
