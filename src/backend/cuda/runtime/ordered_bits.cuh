// Floats as integers that order the same way, so that a value and an index can be compared as one number.
#pragma once

#include <cstdint>

namespace lockstep::cuda {

// Adding zero makes the two zeros equal.
__device__ inline uint32_t ordered_bits(float value) {
  const uint32_t bits = __float_as_uint(value + 0.0F);
  return bits >> 31 != 0 ? ~bits : bits | 0x80000000;
}

__device__ inline float from_ordered_bits(uint32_t bits) {
  return __uint_as_float(bits >> 31 != 0 ? bits & 0x7fffffff : ~bits);
}

}  // namespace lockstep::cuda
