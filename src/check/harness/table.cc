#include "check/harness/table.h"

#include <cmath>
#include <numeric>

#include "formats/scalars.h"

namespace lockstep::check {

float Random::uniform(float low, float high) { return bits_.uniform(low, high); }

// The sum of four uniform values is close enough, and several times faster.
float Random::normal() {
  const uint64_t word = bits();
  const uint64_t sum = (word & 0xFFFF) + ((word >> 16) & 0xFFFF) + ((word >> 32) & 0xFFFF) + (word >> 48);
  return static_cast<float>(static_cast<int>(sum) - 2 * 0xFFFF) * (1.7320508F / 65536);
}

std::vector<float> Random::uniform_vector(int size, float low, float high) {
  std::vector<float> values(size);
  for (float& value : values) value = uniform(low, high);
  return values;
}

std::vector<int> Random::indices(int count, int bound) {
  std::vector<int> values(count);
  for (int& value : values) value = below(bound);
  return values;
}

std::vector<int> Random::permutation(int count) {
  std::vector<int> order(count);
  std::iota(order.begin(), order.end(), 0);
  for (int i = count - 1; i > 0; --i) std::swap(order[i], order[below(i + 1)]);
  return order;
}

Table Random::normal_table(int rows, int width, float deviation) {
  Table table(rows, width);
  for (float& value : table.values) value = round_to_bf16(normal() * deviation);
  return table;
}

Table Random::wide_table(int rows, int width) {
  Table table = normal_table(rows, width, 3.24F);
  for (float& value : table.values) value = std::ldexp(value, -below(14));
  return table;
}

Table Random::uneven_table(int rows, int width) {
  Table table = wide_table(rows, width);
  for (int i = 0; i < rows; ++i) {
    const int exponent = below(13) - 6;
    for (float& value : table.row(i)) value = std::ldexp(value, exponent);
  }
  return table;
}

Table Random::with_low_bits(Table table) {
  for (float& value : table.values) value *= 1 + uniform(-0x1p-8F, 0x1p-8F);
  return table;
}

}  // namespace lockstep::check
