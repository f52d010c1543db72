#pragma once

#include <cstdint>
#include <span>
#include <string>

namespace lockstep::check {

// Counts rows and values that fail a comparison, and remembers where.
class Mismatches {
 public:
  void add(int row, int column, float got, float expected);
  int64_t rows() const { return rows_; }
  std::string describe() const;

 private:
  int64_t rows_ = 0;
  int64_t values_ = 0;
  int last_row_ = 0;
  int lowest_column_ = 0;
  int highest_column_ = 0;
  std::string first_;
};

bool same_bits(std::span<const float> left, std::span<const float> right);

class BitComparison {
 public:
  // `row` names the row in the report.
  void add(int row, std::span<const float> got, std::span<const float> expected);
  int64_t compared_rows() const { return compared_rows_; }
  const Mismatches& mismatches() const { return mismatches_; }
  std::string describe() const;

 private:
  int64_t compared_rows_ = 0;
  Mismatches mismatches_;
  double worst_row_l2_ = 0;
};

// Relative L2 error in which every row weighs the same. So that a local fault cannot hide in the mean, each row must
// also be within 4 times the limit, and each value within 16 times, relative to its own and its row's size.
class ErrorComparison {
 public:
  explicit ErrorComparison(double limit) : limit_(limit) {}

  void add(int row, std::span<const float> got, std::span<const float> expected);
  double limit() const { return limit_; }
  double relative_l2() const;
  bool passes() const;
  std::string describe() const;

 private:
  double limit_;
  int64_t rows_ = 0;
  double sum_of_squares_ = 0;
  double worst_row_l2_ = 0;
  int worst_row_ = 0;
  Mismatches outliers_;
};

}  // namespace lockstep::check
