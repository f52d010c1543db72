#pragma once

#include <array>
#include <span>

namespace lockstep {

// value = step * level + offset
struct Grid {
  float step = 0;
  float offset = 0;
};

// Looks for the evenly spaced levels that lie closest to a group of up to 32 values. Large values weigh more.
class GroupFit {
 public:
  GroupFit(std::span<const float> values, int lowest_level, int highest_level);

  // The step may be negative, which gives the group's largest magnitude the longer side of the range.
  Grid best_without_offset() const;
  // The offset is never positive, because K-quants store its magnitude.
  Grid best_with_offset() const;
  // The index of the best of `grids`, whose number is a multiple of four.
  size_t closest(std::span<const Grid> grids) const;
  int level(int index, Grid grid) const;

 private:
  static constexpr int kLanes = 4;

  // Weighted sums over the group, with each value at its nearest level of some grid.
  struct Sums {
    float level;
    float level_squared;
    float level_by_value;
  };

  std::array<Sums, kLanes> sum_levels(std::span<const Grid, kLanes> grids) const;
  float error(Grid grid, const Sums& sums) const;
  Grid least_squares(const Sums& sums, bool with_offset) const;
  Grid best_refit(std::span<const Grid> starts, bool with_offset) const;

  std::span<const float> values_;
  float lowest_;
  float highest_;
  std::array<float, 32> weights_{};
  float total_weight_ = 0;
  float weighted_sum_ = 0;
};

// The value of the largest magnitude, with its sign; the first if there are several.
float extreme_of(std::span<const float> values);

inline float inverse_or_zero(float value) { return value > 1e-30F || value < -1e-30F ? 1 / value : 0; }

}  // namespace lockstep
