#pragma once

#include <algorithm>
#include <span>

#include "base/integers.h"

namespace lockstep {

using TokenSpan = std::span<const TokenId>;

template <class Container>
int length(const Container& items) {
  return static_cast<int>(items.size());
}

inline int common_prefix(TokenSpan a, TokenSpan b) {
  return static_cast<int>(std::mismatch(a.begin(), a.end(), b.begin(), b.end()).first - a.begin());
}

}  // namespace lockstep
