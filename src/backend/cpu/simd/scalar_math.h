#pragma once

// Functions of a few numbers that give the same bits with every C library.

#include <algorithm>
#include <cmath>
#include <span>

#include "backend/sampling/math.h"

namespace lockstep::cpu {

// exp(-gap) for gap >= 0, cut off where the vector kernels cut it off.
inline float exp_negative(float gap) {
  if (gap <= 64) return sampling::exp_negative(gap);
  return std::isnan(gap) ? gap : 0;
}

inline float sigmoid(float x) {
  const float small = exp_negative(std::abs(x));
  return (x < 0 ? small : 1) / (1 + small);
}

inline float softplus(float x) {
  const float small = exp_negative(std::abs(x));
  return (x < 0 ? 0 : x) +
         (small < 0.4F ? sampling::log_ratio(small / (2 + small)) : sampling::log_positive(1 + small));
}

inline void softmax(std::span<float> values) {
  const float best = *std::ranges::max_element(values);
  float total = 0;
  for (float& value : values) {
    value = exp_negative(best - value);
    total += value;
  }
  for (float& value : values) value /= total;
}

}  // namespace lockstep::cpu
