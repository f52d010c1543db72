// Launches the two operations that mix tokens.
#pragma once

#include "backend/cuda/step_runner.h"

namespace lockstep::cuda {

void attend(Gpu& gpu, StepRunner& runner, const DeviceRows& projected, const AttentionWeights& weights,
            const DeviceCache& cache, DeviceRows& out);

void delta_rule(Gpu& gpu, StepRunner& runner, const DeviceRows& projected, const DeltaWeights& weights,
                const DeviceCache& cache, DeviceRows& out);

// The spill memory that the delta rule needs for steps of so many tokens.
int64_t delta_spill_bytes(int value_heads, int step_rows);

}  // namespace lockstep::cuda
