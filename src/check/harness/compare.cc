#include "check/harness/compare.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "formats/scalars.h"

namespace lockstep::check {
namespace {

constexpr double kRowAllowance = 4;
constexpr double kValueAllowance = 16;

double norm_of(std::span<const float> values) {
  double sum = 0;
  for (const double value : values) sum += value * value;
  return std::sqrt(sum);
}

// Infinite rather than NaN, so that it can be ordered.
double row_l2(std::span<const float> got, std::span<const float> expected) {
  double sum = 0;
  for (size_t i = 0; i < got.size(); ++i) {
    const double error = double{got[i]} - expected[i];
    sum += error * error;
  }
  if (std::isnan(sum)) return std::numeric_limits<double>::infinity();
  return sum == 0 ? 0 : std::sqrt(sum) / norm_of(expected);
}

}  // namespace

void Mismatches::add(int row, int column, float got, float expected) {
  if (values_++ == 0) {
    first_ = fmt::format("[{}, {}] got {:.9g}, expected {:.9g}", row, column, got, expected);
    lowest_column_ = highest_column_ = column;
  }
  if (rows_ == 0 || row != last_row_) ++rows_;
  last_row_ = row;
  lowest_column_ = std::min(lowest_column_, column);
  highest_column_ = std::max(highest_column_, column);
}

std::string Mismatches::describe() const {
  if (values_ == 0) return "no value stands out";
  return fmt::format("{} values in {} rows (the last is {}), columns {}-{}; first {}", values_, rows_, last_row_,
                     lowest_column_, highest_column_, first_);
}

bool same_bits(std::span<const float> left, std::span<const float> right) {
  return left.size() == right.size() && std::memcmp(left.data(), right.data(), left.size_bytes()) == 0;
}

void BitComparison::add(int row, std::span<const float> got, std::span<const float> expected) {
  ++compared_rows_;
  if (same_bits(got, expected)) return;
  worst_row_l2_ = std::max(worst_row_l2_, row_l2(got, expected));
  for (int i = 0; i < std::ssize(got); ++i) {
    if (float_to_bits(got[i]) != float_to_bits(expected[i])) mismatches_.add(row, i, got[i], expected[i]);
  }
}

std::string BitComparison::describe() const {
  return fmt::format("of {} rows, bits differ (L2 up to {:.1e}) in {}", compared_rows_, worst_row_l2_,
                     mismatches_.describe());
}

void ErrorComparison::add(int row, std::span<const float> got, std::span<const float> expected) {
  const double error = row_l2(got, expected);
  ++rows_;
  sum_of_squares_ += error * error;
  if (error > worst_row_l2_) {
    worst_row_l2_ = error;
    worst_row_ = row;
  }
  const double typical = norm_of(expected) / std::sqrt(static_cast<double>(expected.size()));
  for (int i = 0; i < std::ssize(got); ++i) {
    const bool is_close =
        std::abs(got[i] - expected[i]) <= kValueAllowance * limit_ * (typical + std::abs(expected[i]));
    if (!is_close) outliers_.add(row, i, got[i], expected[i]);
  }
}

double ErrorComparison::relative_l2() const {
  return rows_ == 0 ? 0 : std::sqrt(sum_of_squares_ / static_cast<double>(rows_));
}

bool ErrorComparison::passes() const {
  return relative_l2() <= limit_ && worst_row_l2_ <= kRowAllowance * limit_ && outliers_.rows() == 0;
}

std::string ErrorComparison::describe() const {
  return fmt::format("L2 {:.1e} over {} rows, limit {:.1e}, row {} has {:.1e}; {}", relative_l2(), rows_, limit_,
                     worst_row_, worst_row_l2_, outliers_.describe());
}

}  // namespace lockstep::check
