#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "formats/dtype.h"

namespace lockstep {

// SplitMix64: the same sequence on every platform, which the standard distributions do not promise.
class RandomBits {
 public:
  explicit RandomBits(uint64_t seed) : state_(mix(seed)) {}
  // Starts from the state itself, where another program's sequence must be repeated.
  static RandomBits from_state(uint64_t state) {
    RandomBits random(0);
    random.state_ = state;
    return random;
  }

  uint64_t next() { return mix(state_ += 0x9E3779B97F4A7C15); }
  float uniform(float low, float high) { return low + (high - low) * static_cast<float>(next() >> 40) * 0x1p-24F; }

 private:
  static uint64_t mix(uint64_t bits) {
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB;
    return bits ^ (bits >> 31);
  }

  uint64_t state_;
};

// The numbers below `count`, shuffled.
std::vector<int32_t> random_order(int count, uint64_t seed);

// Fills whole blocks of `type` with valid random data at about the speed of memory, with no quantiser involved.
// The values have a mean near zero and a standard deviation near `deviation`, except for the types that need a scale
// from outside: there the returned factor, to be used as the tensor's scale, brings them to it. Otherwise it is 1.
// For kNvfp4Planes this fills the codes, and the factor assumes block scales of 1.
float fill_random_blocks(DType type, float deviation, uint64_t seed, std::span<uint8_t> out);

}  // namespace lockstep
