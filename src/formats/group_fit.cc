#include "formats/group_fit.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace lockstep {
namespace {

// Each lane tries its own grid, so no sum changes its order.
using Lanes = float __attribute__((vector_size(16)));

// Adding this leaves a float no bits for a fraction.
constexpr float kRounder = 0x1.8p23F;

}  // namespace

float extreme_of(std::span<const float> values) {
  return *std::max_element(values.begin(), values.end(), [](float a, float b) { return std::abs(a) < std::abs(b); });
}

GroupFit::GroupFit(std::span<const float> values, int lowest_level, int highest_level)
    : values_(values), lowest_(static_cast<float>(lowest_level)), highest_(static_cast<float>(highest_level)) {
  const float per_largest = std::abs(inverse_or_zero(extreme_of(values)));
  for (size_t i = 0; i < values.size(); ++i) {
    weights_[i] = 0.4F + std::abs(values[i]) * per_largest;
    total_weight_ += weights_[i];
    weighted_sum_ += weights_[i] * values[i];
  }
}

int GroupFit::level(int index, Grid grid) const {
  const float position = (values_[index] - grid.offset) * inverse_or_zero(grid.step);
  return static_cast<int>(std::clamp(position, lowest_, highest_) + kRounder - kRounder);
}

std::array<GroupFit::Sums, GroupFit::kLanes> GroupFit::sum_levels(std::span<const Grid, kLanes> grids) const {
  Lanes inverse{};
  Lanes offset{};
  for (int lane = 0; lane < kLanes; ++lane) {
    inverse[lane] = inverse_or_zero(grids[lane].step);
    offset[lane] = grids[lane].offset;
  }
  const Lanes lowest = Lanes{} + lowest_;
  const Lanes highest = Lanes{} + highest_;
  Lanes plain{};
  Lanes squared{};
  Lanes by_value{};
  for (size_t i = 0; i < values_.size(); ++i) {
    Lanes levels = (values_[i] - offset) * inverse;
    levels = levels > lowest ? levels : lowest;
    levels = (levels < highest ? levels : highest) + kRounder - kRounder;
    const Lanes weighted = levels * weights_[i];
    plain += weighted;
    squared += weighted * levels;
    by_value += weighted * values_[i];
  }
  std::array<Sums, kLanes> sums{};
  for (int lane = 0; lane < kLanes; ++lane) sums[lane] = {plain[lane], squared[lane], by_value[lane]};
  return sums;
}

// The weighted squared error, less a part that no grid changes.
float GroupFit::error(Grid grid, const Sums& sums) const {
  return grid.step * (grid.step * sums.level_squared + 2 * (grid.offset * sums.level - sums.level_by_value)) +
         grid.offset * (grid.offset * total_weight_ - 2 * weighted_sum_);
}

Grid GroupFit::least_squares(const Sums& sums, bool with_offset) const {
  const float spread = total_weight_ * sums.level_squared - sums.level * sums.level;
  if (with_offset) {
    const float step = spread > 0.1F ? (total_weight_ * sums.level_by_value - sums.level * weighted_sum_) / spread : 0;
    const float offset = (weighted_sum_ - step * sums.level) / total_weight_;
    if (offset <= 0 && step >= 0) return {step, offset};
  }
  return {sums.level_by_value * inverse_or_zero(sums.level_squared)};
}

Grid GroupFit::best_refit(std::span<const Grid> starts, bool with_offset) const {
  Grid best;
  float least = std::numeric_limits<float>::infinity();
  for (size_t first = 0; first < starts.size(); first += kLanes) {
    for (const Sums& sums : sum_levels(starts.subspan(first).first<kLanes>())) {
      const Grid grid = least_squares(sums, with_offset);
      if (const float found = error(grid, sums); found < least) {
        least = found;
        best = grid;
      }
    }
  }
  return best;
}

Grid GroupFit::best_without_offset() const {
  const float extreme = extreme_of(values_);
  std::array<Grid, 16> starts;
  for (size_t i = 0; i < starts.size(); ++i) starts[i] = {extreme / (lowest_ + 0.25F * static_cast<float>(i) - 0.5F)};
  return best_refit(starts, false);
}

Grid GroupFit::best_with_offset() const {
  // How many steps beyond the last level each end of the values may lie.
  constexpr std::array kOverhangs = {0.0F, -0.3F, 0.3F, 0.6F};
  const auto [least, most] = std::minmax_element(values_.begin(), values_.end());
  const float low = std::min(*least, 0.0F);
  std::array<Grid, kOverhangs.size() * kOverhangs.size()> starts;
  Grid* start = starts.data();
  for (const float below : kOverhangs) {
    for (const float above : kOverhangs) {
      const float step = (*most - low) / (highest_ + below + above);
      *start++ = {step, low + below * step};
    }
  }
  return best_refit(starts, true);
}

size_t GroupFit::closest(std::span<const Grid> grids) const {
  size_t best = 0;
  float least = std::numeric_limits<float>::infinity();
  for (size_t first = 0; first < grids.size(); first += kLanes) {
    const std::array<Sums, kLanes> sums = sum_levels(grids.subspan(first).first<kLanes>());
    for (size_t i = first; i < first + kLanes; ++i) {
      if (const float found = error(grids[i], sums[i - first]); found < least) {
        least = found;
        best = i;
      }
    }
  }
  return best;
}

}  // namespace lockstep
