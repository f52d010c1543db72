#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "formats/random_blocks.h"

namespace lockstep::check {

// Rows of floats on the host.
struct Table {
  Table() = default;
  Table(int rows, int width, float fill = 0) : width(width), values(static_cast<size_t>(rows) * width, fill) {}

  int rows() const { return static_cast<int>(values.size() / width); }
  std::span<float> row(int index) { return {values.data() + static_cast<size_t>(index) * width, size_t(width)}; }
  std::span<const float> row(int index) const {
    return {values.data() + static_cast<size_t>(index) * width, size_t(width)};
  }
  void append(std::span<const float> row) { values.insert(values.end(), row.begin(), row.end()); }
  Table gather(std::span<const int> indices) const;
  Table columns(int first, int count) const;

  int width = 1;
  std::vector<float> values;
};

// Tables come rounded to BF16, so that every back end starts from the same numbers.
class Random {
 public:
  explicit Random(uint64_t seed) : bits_(seed) {}

  uint64_t bits() { return bits_.next(); }
  int below(int count) { return static_cast<int>(bits() % count); }
  float uniform(float low, float high);
  float normal();
  std::vector<float> uniform_vector(int size, float low, float high);
  std::vector<int> indices(int count, int bound);
  std::vector<int> permutation(int count);

  Table normal_table(int rows, int width, float deviation = 1);
  // Magnitudes spread over 14 octaves, so that sums round and their order shows. Rows have a mean square near 1.
  Table wide_table(int rows, int width);
  // The same, with each row scaled by its own power of two.
  Table uneven_table(int rows, int width);
  // Fills the bits that BF16 lacks, so that arithmetic below FP32 shows.
  Table with_low_bits(Table table);

 private:
  RandomBits bits_;
};

}  // namespace lockstep::check
