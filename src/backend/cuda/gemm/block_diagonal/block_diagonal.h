// Block-diagonal matrices and their GEMM.
#pragma once

#include "backend/cuda/runtime/step_runner.h"

namespace lockstep::cuda {

// Fails on a shape that the kernels do not take.
int64_t grouped_bytes(const GroupShape& shape);
std::unique_ptr<GroupedMatrix> make_grouped(Gpu& gpu, const GroupShape& shape, std::span<const float> values);
void project_groups(Gpu& gpu, StepRunner& runner, const DeviceRows& in, const GroupedMatrix& matrix, DeviceRows& out);

}  // namespace lockstep::cuda
