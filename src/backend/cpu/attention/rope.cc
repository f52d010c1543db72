#include "backend/cpu/attention/rope.h"

#include <algorithm>

namespace lockstep::cpu {
namespace {

struct Turn {
  double cosine;
  double sine;
};

// The C library's results vary with its version and the processor, so this is a series of our own.
Turn turn_by(double angle) {
  constexpr double kRounder = 0x1.8p52;
  constexpr double kTwoPiHigh = 0x1.921fb5p2;  // short, so that its product with a count of turns is exact
  constexpr double kTwoPiLow = 0x1.110b4611a6263p-24;
  const double turns = (angle * 0.15915494309189535 + kRounder) - kRounder;
  const double half = 0.5 * ((angle - turns * kTwoPiHigh) - turns * kTwoPiLow);
  double cosine = 1;
  double sine = 1;
#pragma GCC unroll 8
  for (int n = 16; n > 0; n -= 2) {
    cosine = 1 - half * half * (1.0 / (n * (n - 1))) * cosine;
    sine = 1 - half * half * (1.0 / (n * (n + 1))) * sine;
  }
  sine *= half;
  return {1 - 2 * sine * sine, 2 * sine * cosine};
}

template <int64_t kStep>
void rotate_pairs(float* first, float* second, const float* cosines, const float* sines, int64_t pairs) {
  for (int64_t i = 0; i < pairs; ++i) {
    const float x = first[kStep * i];
    const float y = second[kStep * i];
    first[kStep * i] = x * cosines[i] - y * sines[i];
    second[kStep * i] = y * cosines[i] + x * sines[i];
  }
}

}  // namespace

void RopeTable::prepare(std::span<const RopePosition> positions, const AttentionShape& shape, const Vector* frequencies,
                        ThreadPool& pool) {
  const int64_t pairs = shape.rotary_size / 2;
  const float* wanted = pairs == 0 ? nullptr : CpuVector::values(frequencies, pairs, "the RoPE frequency table");
  adjacent_pairs_ = shape.adjacent_pairs;
  if (scale_ == shape.rotary_scale && spatial_pairs_ == shape.spatial_pairs &&
      std::equal(wanted, wanted + pairs, frequencies_.begin(), frequencies_.end()) &&
      std::equal(positions.begin(), positions.end(), positions_.begin(), positions_.end())) {
    return;
  }
  table_.resize(positions.size() * 2 * pairs);
  positions_.assign(positions.begin(), positions.end());
  frequencies_.assign(wanted, wanted + pairs);
  scale_ = shape.rotary_scale;
  spatial_pairs_ = shape.spatial_pairs;
  pool.for_each(std::ssize(positions), 8, [&](int64_t row, int) {
    float* cosines = table_.data() + 2 * pairs * row;
    // Choosing axes in a loop of its own leaves the next one free to be vectorised.
    for (int i = 0; i < pairs; ++i) cosines[i] = static_cast<float>(positions[row][shape.rope_axis(i)]) * wanted[i];
    for (int64_t i = 0; i < pairs; ++i) {
      const Turn turn = turn_by(cosines[i]);
      cosines[i] = static_cast<float>(turn.cosine) * shape.rotary_scale;
      cosines[pairs + i] = static_cast<float>(turn.sine) * shape.rotary_scale;
    }
  });
}

void RopeTable::rotate(int64_t row, float* head) const {
  const int64_t pairs = std::ssize(frequencies_);
  const float* cosines = table_.data() + 2 * pairs * row;
  if (adjacent_pairs_) {
    rotate_pairs<2>(head, head + 1, cosines, cosines + pairs, pairs);
  } else {
    rotate_pairs<1>(head, head + pairs, cosines, cosines + pairs, pairs);
  }
}

}  // namespace lockstep::cpu
