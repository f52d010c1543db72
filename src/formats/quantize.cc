#include "formats/quantize.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "base/error.h"
#include "formats/traits.h"

namespace lockstep {
namespace {

using Values = std::span<const float>;
using Lanes = float __attribute__((vector_size(16)));

// Adding this and taking it away again rounds a float to an integer.
constexpr float kRounder = 0x1.8p23F;

// value = step * level + offset
struct Grid {
  float step = 0;
  float offset = 0;
};

// The value of the largest magnitude, with its sign; the first if there are several.
float extreme_of(Values values) {
  return *std::max_element(values.begin(), values.end(), [](float a, float b) { return std::abs(a) < std::abs(b); });
}

float inverse_or_zero(float value) { return value > 1e-30F || value < -1e-30F ? 1 / value : 0; }

// Looks for the evenly spaced levels that lie closest to a group of up to 32 values. Large values weigh more.
class GroupFit {
 public:
  GroupFit(Values values, int lowest_level, int highest_level)
      : values_(values), lowest_(static_cast<float>(lowest_level)), highest_(static_cast<float>(highest_level)) {
    const float per_largest = std::abs(inverse_or_zero(extreme_of(values)));
    for (size_t i = 0; i < values.size(); ++i) {
      weights_[i] = 0.4F + std::abs(values[i]) * per_largest;
      total_weight_ += weights_[i];
      weighted_sum_ += weights_[i] * values[i];
    }
  }

  // The step may be negative, which gives the group's largest magnitude the longer side of the range.
  Grid best_without_offset() const {
    const float extreme = extreme_of(values_);
    std::array<Grid, 16> starts;
    for (size_t i = 0; i < starts.size(); ++i) starts[i] = {extreme / (lowest_ + 0.25F * static_cast<float>(i) - 0.5F)};
    return best_refit(starts, false);
  }

  // The offset is never positive, because K-quants store its magnitude.
  Grid best_with_offset() const {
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

  // The index of the best of `grids`, whose number is a multiple of four.
  size_t closest(std::span<const Grid> grids) const {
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

  int level(int index, Grid grid) const {
    const float position = (values_[index] - grid.offset) * inverse_or_zero(grid.step);
    return static_cast<int>(std::clamp(position, lowest_, highest_) + kRounder - kRounder);
  }

 private:
  static constexpr int kLanes = 4;

  // Weighted sums over the group, with each value at its nearest level of some grid.
  struct Sums {
    float level;
    float level_squared;
    float level_by_value;
  };

  // Each lane tries its own grid, so no sum changes its order.
  std::array<Sums, kLanes> sum_levels(std::span<const Grid, kLanes> grids) const {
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
  float error(Grid grid, const Sums& sums) const {
    return grid.step * (grid.step * sums.level_squared + 2 * (grid.offset * sums.level - sums.level_by_value)) +
           grid.offset * (grid.offset * total_weight_ - 2 * weighted_sum_);
  }

  Grid least_squares(const Sums& sums, bool with_offset) const {
    const float spread = total_weight_ * sums.level_squared - sums.level * sums.level;
    if (with_offset) {
      const float step =
          spread > 0.1F ? (total_weight_ * sums.level_by_value - sums.level * weighted_sum_) / spread : 0;
      const float offset = (weighted_sum_ - step * sums.level) / total_weight_;
      if (offset <= 0 && step >= 0) return {step, offset};
    }
    return {sums.level_by_value * inverse_or_zero(sums.level_squared)};
  }

  Grid best_refit(std::span<const Grid> starts, bool with_offset) const {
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

  Values values_;
  float lowest_;
  float highest_;
  std::array<float, 32> weights_{};
  float total_weight_ = 0;
  float weighted_sum_ = 0;
};

// The inverses of the block decoders' helpers. A block starts as zeros.
template <int kRunBytes>
void put_split_nibble(uint8_t* runs, int i, int code) {
  runs[i / (2 * kRunBytes) * kRunBytes + i % kRunBytes] |= (code & 15) << (i / kRunBytes % 2 * 4);
}

void put_k_quant_scales(uint8_t* packed, int group, int scale, int minimum) {
  if (group < 4) {
    packed[group] |= scale;
    packed[group + 4] |= minimum;
  } else {
    packed[group + 4] = (scale & 15) | ((minimum & 15) << 4);
    packed[group - 4] |= (scale >> 4) << 6;
    packed[group] |= (minimum >> 4) << 6;
  }
}

// Returns the value as stored.
float put_f16(uint8_t* at, float value) {
  store_unaligned(at, float_to_f16(value));
  return load_f16(at);
}

int rounded_within(float value, int lowest, int highest) {
  return static_cast<int>(std::lround(std::clamp(value, static_cast<float>(lowest), static_cast<float>(highest))));
}

template <class Block>
GroupFit fit_of(Values values, int group) {
  return {values.subspan(size_t{Block::kGroup} * group, Block::kGroup), Block::level(0),
          Block::level((1 << Block::kBits) - 1)};
}

float e2m1_error(Values values, float scale) {
  const Lanes zero{};
  Lanes sums{};
  for (size_t first = 0; first < values.size(); first += 4) {
    const auto scaled = load_unaligned<Lanes>(reinterpret_cast<const uint8_t*>(&values[first])) * (1 / scale);
    const Lanes size = scaled > zero ? scaled : -scaled;
    // The last place of this number is the distance between the levels near `size`.
    const Lanes rounder = size < 2 ? zero + 0x1p22F : size < 4 ? zero + 0x1p23F : zero + 0x1p24F;
    const Lanes difference = size - ((size < kE2m1Max ? size : zero + kE2m1Max) + rounder - rounder);
    sums += difference * difference;
  }
  return (sums[0] + sums[1] + sums[2] + sums[3]) * scale * scale;
}

}  // namespace

void Traits<DType::kQ8_0>::quantize(Values values, uint8_t* block) {
  const float step = std::abs(extreme_of(values)) / 127;
  const float inverse = inverse_or_zero(step);
  put_f16(block, step);
  for (int i = 0; i < kValues; ++i) block[2 + i] = static_cast<uint8_t>(std::lround(values[i] * inverse));
}

// These types are defined by plain rounding between the block's extremes, so every quantiser gives the same bytes.
template <int kCodeBits, bool kWithOffset>
void LinearBlock<kCodeBits, kWithOffset>::quantize(Values values, uint8_t* block) {
  constexpr int kTop = (1 << kBits) - 1;
  constexpr int kZero = kWithOffset ? 0 : (kTop + 1) / 2;
  Grid grid;
  if constexpr (kWithOffset) {
    const auto [least, most] = std::minmax_element(values.begin(), values.end());
    grid = {(*most - *least) / kTop, *least};
    put_f16(block + 2, grid.offset);
  } else {
    grid = {extreme_of(values) / -kZero};
  }
  put_f16(block, grid.step);
  const float inverse = inverse_or_zero(grid.step);
  uint8_t* nibbles = block + kBytes - 16;
  for (int i = 0; i < kValues; ++i) {
    const int code = std::min(kTop, static_cast<int>((values[i] - grid.offset) * inverse + (kZero + 0.5F)));
    put_split_nibble<16>(nibbles, i, code);
    if constexpr (kBits == 5) nibbles[i / 8 - 4] |= (code >> 4) << (i % 8);
  }
}

// Each group gets its own best grid. Once those are quantised too, it takes the best of the stored ones around it.
template <int kCodeBits>
void KBlockWithMinimums<kCodeBits>::quantize(Values values, uint8_t* block) {
  constexpr int kGroups = kValues / kGroup;
  constexpr int kTopScale = 63;
  std::array<Grid, kGroups> wanted;
  Grid largest;
  for (int group = 0; group < kGroups; ++group) {
    wanted[group] = fit_of<KBlockWithMinimums>(values, group).best_with_offset();
    largest = {std::max(largest.step, wanted[group].step), std::min(largest.offset, wanted[group].offset)};
  }
  const float step_unit = put_f16(block, largest.step / kTopScale);
  const float offset_unit = -put_f16(block + 2, std::abs(largest.offset) / kTopScale);
  for (int group = 0; group < kGroups; ++group) {
    std::array<std::pair<int, int>, 12> choices;
    std::array<Grid, choices.size()> grids;
    const int scale = rounded_within(wanted[group].step * inverse_or_zero(step_unit), 1, kTopScale - 1);
    const int minimum = rounded_within(wanted[group].offset * inverse_or_zero(offset_unit) - 0.5F, 1, kTopScale - 2);
    for (int i = 0; i < std::ssize(grids); ++i) {
      choices[i] = {scale - 1 + i / 4, minimum - 1 + i % 4};
      grids[i] = {step_unit * static_cast<float>(choices[i].first),
                  offset_unit * static_cast<float>(choices[i].second)};
    }
    const GroupFit fit = fit_of<KBlockWithMinimums>(values, group);
    const size_t best = fit.closest(grids);
    put_k_quant_scales(block + 4, group, choices[best].first, choices[best].second);
    for (int i = 0; i < kGroup; ++i) {
      const int code = fit.level(i, grids[best]);
      put_split_nibble<32>(block + kBytes - 128, group * kGroup + i, code);
      if constexpr (kBits == 5) block[16 + i] |= (code >> 4) << group;
    }
  }
}

void Traits<DType::kQ6_K>::quantize(Values values, uint8_t* block) {
  std::array<float, kValues / kGroup> wanted{};
  for (int group = 0; group < std::ssize(wanted); ++group) {
    wanted[group] = fit_of<Traits>(values, group).best_without_offset().step;
  }
  const float unit = put_f16(block + kScaleAt, extreme_of(wanted) / INT8_MIN);
  for (int group = 0; group < std::ssize(wanted); ++group) {
    const int first = rounded_within(wanted[group] * inverse_or_zero(unit) - 1.5F, INT8_MIN, INT8_MAX - 3);
    std::array<Grid, 4> grids;
    for (int i = 0; i < std::ssize(grids); ++i) grids[i] = {unit * static_cast<float>(first + i)};
    const GroupFit fit = fit_of<Traits>(values, group);
    const size_t best = fit.closest(grids);
    block[192 + group] = static_cast<uint8_t>(first + static_cast<int>(best));
    for (int i = group * kGroup; i < (group + 1) * kGroup; ++i) {
      const int code = fit.level(i % kGroup, grids[best]) + 32;
      put_split_nibble<64>(block, i, code);
      block[128 + i / 128 * 32 + i % 32] |= (code >> 4) << (i / 32 % 4 * 2);
    }
  }
}

// Tries the scales that take the group's largest value anywhere from just past 6 down to 4.
void Nvfp4::quantize(Values values, uint8_t* block) {
  for (int group = 0; group < kValues / kGroup; ++group) {
    const Values part = values.subspan(size_t{kGroup} * group, kGroup);
    const float largest = std::abs(extreme_of(part));
    if (largest == 0) continue;
    float least = std::numeric_limits<float>::infinity();
    const int last = std::max<int>(1, float_to_e4m3(largest / 4));
    for (int code = std::max(1, float_to_e4m3(largest / kE2m1Max) - 1); code <= last; ++code) {
      if (const float error = e2m1_error(part, e4m3_to_float(code)); error < least) {
        least = error;
        block[group] = code;
      }
    }
    const float scale = e4m3_to_float(block[group]);
    for (int i = 0; i < kGroup; ++i) {
      put_split_nibble<8>(block + 4, group * kGroup + i, float_to_e2m1(part[i] / scale));
    }
  }
}

void quantize_row(DType type, std::span<const float> values, uint8_t* out) {
  visit_format(type, [&]<class Format>(Format) {
    if constexpr (!HasQuantizer<Format>) {
      fail("there is no quantiser for {}", dtype_name(type));
    } else if constexpr (FloatFormat<Format>) {
      for (size_t i = 0; i < values.size(); ++i) store_unaligned(out + i * Format::kBytes, Format::narrow(values[i]));
    } else {
      std::fill_n(out, row_bytes(type, std::ssize(values)), 0);
      for (size_t first = 0; first < values.size(); first += Format::kValues, out += Format::kBytes) {
        Format::quantize(values.subspan(first, Format::kValues), out);
      }
    }
  });
}

float nvfp4_tensor_scale(float largest) { return largest > 1e-20F ? largest / (4 * kE4m3Max) : 1; }

}  // namespace lockstep
