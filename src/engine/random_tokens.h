#pragma once

#include <cstdint>
#include <random>
#include <vector>

#include "base/integers.h"

namespace lockstep {

// Seeded choices for made-up workloads. They are the same on every platform, which the standard distributions are not.
class RandomTokens {
 public:
  RandomTokens(uint64_t seed, int vocabulary) : generator_(seed), vocabulary_(vocabulary) {}

  // Both ends can come up.
  int between(int low, int high) { return low + static_cast<int>(generator_() % (high - low + 1)); }

  std::vector<TokenId> draw(int count) { return extend({}, count); }
  std::vector<TokenId> extend(std::vector<TokenId> tokens, int count) {
    for (int index = 0; index < count; ++index) tokens.push_back(between(0, vocabulary_ - 1));
    return tokens;
  }

 private:
  std::mt19937_64 generator_;
  int vocabulary_;
};

}  // namespace lockstep
