#pragma once

#include "backend/cuda/runtime/step_runner.h"

namespace lockstep::cuda {

// `gates` is null except for KDA.
void delta_rule(Gpu& gpu, StepRunner& runner, const DeviceRows& projected, const DeviceRows* gates,
                const DeltaWeights& weights, const DeviceCache& cache, DeviceRows& out);

// The the workspace that steps of so many tokens need.
int64_t delta_workspace_bytes(const CacheShape& shape, int step_rows);

}  // namespace lockstep::cuda
