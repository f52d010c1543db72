#pragma once

#include <cstdint>
#include <vector>

#include "backend/common/float_table.h"
#include "formats/random_blocks.h"

namespace lockstep::check {

using Table = FloatTable;

// Normal, wide and uneven tables come rounded to BF16, so that every back end starts from the same numbers.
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

  Table uniform_table(int rows, int width, float low, float high) {
    return {uniform_vector(rows * width, low, high), width};
  }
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
