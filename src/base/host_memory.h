#pragma once

#include <cstdint>

namespace lockstep {

// What this process can still take without swapping, counting its container's limit.
int64_t available_host_bytes();

}  // namespace lockstep
