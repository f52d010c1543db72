#pragma once

#include "backend/cuda/runtime/step_runner.h"

namespace lockstep::cuda {

void attend_latent(Gpu& gpu, StepRunner& runner, const DeviceRows& queries, const DeviceRows& absorbed,
                   const DeviceRows& keys, const LatentWeights& weights, const DeviceCache& cache, DeviceRows& out);

// The the workspace that steps of so many tokens need.
int64_t mla_workspace_bytes(const CacheShape& shape, int step_rows);

}  // namespace lockstep::cuda
