#pragma once

#include "backend/cuda/moe/grouped_plan.h"
#include "backend/cuda/moe/weights.h"

namespace lockstep::cuda {

// Runs gate, up and down of the routed and the shared experts, after the routing kernel has filled the workspace.
// Native FP8 experts read the quantised rows that it left there, and not `in`.
void launch_grouped_experts(Gpu& gpu, const DeviceExperts& experts, const GroupedPlan& plan,
                            const ExpertWorkspace& offsets, const DeviceRows& in, Label label);

}  // namespace lockstep::cuda
