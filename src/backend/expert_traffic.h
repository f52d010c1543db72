#pragma once

#include <cstdint>

namespace lockstep {

// Totals over the layers that are not all resident. An expert counts once in a step.
struct ExpertTraffic {
  int64_t uses = 0;
  int64_t misses = 0;
  int64_t bytes = 0;
};

}  // namespace lockstep
