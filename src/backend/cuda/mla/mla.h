#pragma once

#include "backend/cuda/runtime/step_runner.h"

namespace lockstep::cuda {

void attend_latent(Gpu& gpu, StepRunner& runner, const DeviceRows& queries, const DeviceRows& absorbed,
                   const DeviceRows& keys, const LatentWeights& weights, const DeviceCache& cache, DeviceRows& out);

// The spill memory that steps of so many tokens need.
int64_t latent_spill_bytes(const CacheShape& shape, int step_rows);

}  // namespace lockstep::cuda
