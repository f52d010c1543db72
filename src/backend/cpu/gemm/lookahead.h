#pragma once

#include <unordered_map>

#include "backend/cpu/gemm/gemm.h"

namespace lockstep::cpu {

// Remembers which GEMMs followed which, so that threads can fetch the next one's weights while they wait.
// A wrong guess costs only bandwidth.
class Lookahead {
 public:
  // Notes that `gemms` run now, and returns what followed them last time, or null. That lives as long as this does.
  const ReadAhead* advance(std::span<const Gemm> gemms, const ThreadPool& pool);

 private:
  struct Entry {
    ReadAhead memory;  // never changes, because workers read it at any time
    const Entry* next = nullptr;
  };

  std::unordered_map<const uint8_t*, Entry> entries_;  // by the address of the first panel
  Entry* latest_ = nullptr;
};

}  // namespace lockstep::cpu
