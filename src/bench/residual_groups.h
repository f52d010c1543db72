#pragma once

#include "bench/kernel_timer.h"

namespace lockstep {

// The FP32 row product, grouped products, branches and hyper-connections.
void add_stream_groups(std::vector<KernelGroup>& groups, bool on_gpu);

}  // namespace lockstep
