// Checks and launches the FP32 row GEMM.
#pragma once

#include "backend/cuda/gemm/fp32/arguments.h"
#include "backend/cuda/runtime/step_runner.h"

namespace lockstep::cuda {

Fp32GemmArgs prepare_fp32_gemm(Gpu& gpu, StepRunner& runner, const DeviceRows& in, const Vector& matrix,
                               DeviceRows& out);
void launch_fp32_gemm(Gpu& gpu, const Fp32GemmArgs& args);

}  // namespace lockstep::cuda
