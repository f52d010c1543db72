// The step descriptor is one array of 32-bit words, to which each plan appends its own sections.
#pragma once

#include <cstdint>
#include <cstring>
#include <vector>

#include "base/integers.h"

namespace lockstep::cuda {

// An array inside the descriptor.
struct Section {
  int offset = 0;  // in 32-bit words
  int count = 0;
};

template <class T>
Section append(std::vector<int32_t>& words, const std::vector<T>& values, size_t alignment = 4) {
  const size_t offset = round_up(words.size(), alignment);
  words.resize(offset + values.size() * sizeof(T) / 4);
  if (!values.empty()) std::memcpy(&words[offset], values.data(), values.size() * sizeof(T));
  return {static_cast<int>(offset), static_cast<int>(values.size())};
}

}  // namespace lockstep::cuda
