// Checks and launches the FP32 row product.
#pragma once

#include "backend/cuda/gemm/fp32/arguments.h"
#include "backend/cuda/runtime/step_runner.h"

namespace lockstep::cuda {

FloatProductArgs prepare_float_product(Gpu& gpu, StepRunner& runner, const DeviceRows& in, const Vector& matrix,
                                       DeviceRows& out);
void launch_float_product(Gpu& gpu, const FloatProductArgs& args);

}  // namespace lockstep::cuda
