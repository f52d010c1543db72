#pragma once

#include "backend/cuda/runtime/step_runner.h"

namespace lockstep::cuda {

void attend(Gpu& gpu, StepRunner& runner, const DeviceRows& projected, const AttentionWeights& weights,
            const DeviceCache& cache, DeviceRows& out);

// The spill memory that steps of so many tokens need.
int64_t attention_spill_bytes(const CacheShape& shape, int step_rows);

}  // namespace lockstep::cuda
