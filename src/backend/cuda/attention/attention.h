#pragma once

#include "backend/cuda/runtime/step_runner.h"

namespace lockstep::cuda {

void attend(Gpu& gpu, StepRunner& runner, const DeviceRows& projected, const AttentionWeights& weights,
            const DeviceCache& cache, DeviceRows& out);

// The the workspace that steps of so many tokens need.
int64_t attention_workspace_bytes(const CacheShape& shape, int step_rows);

}  // namespace lockstep::cuda
