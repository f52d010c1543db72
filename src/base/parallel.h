#pragma once

#include <cstdint>
#include <functional>

namespace lockstep {

// The cores that this process may use, counting its affinity mask and its container's quota.
int available_cores();

// Calls body(0) to body(count - 1) in no fixed order and rethrows the first exception. It starts its own threads
// (0 means one per core), so it suits load-time work, not decoding steps.
void parallel_for(int64_t count, const std::function<void(int64_t)>& body, int threads = 0);

}  // namespace lockstep
