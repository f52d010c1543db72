#pragma once

#include <memory>

#include "backend/common/host_steps.h"
#include "backend/cpu/gemm/gemm.h"
#include "backend/cpu/runtime/profile.h"

namespace lockstep::cpu {

// They check their arguments, and hand the work to the folder of each operation.
std::unique_ptr<Operations> make_operations(Processor processor, HostSteps& steps, Profile& profile,
                                            Lookahead& lookahead);
// The most scratch memory that they take, apart from MoE layers.
int64_t workspace_bytes(const CacheShape& shape, int step_rows, int threads);

}  // namespace lockstep::cpu
