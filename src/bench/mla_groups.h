#pragma once

#include <vector>

#include "bench/kernel_timer.h"

namespace lockstep {

// Latent attention at the shapes of Kimi Linear and GLM-5.3-Flash.
void add_latent_groups(std::vector<KernelGroup>& groups, bool on_gpu);

}  // namespace lockstep
