// Checks and launches the FP32 row product.
#pragma once

#include "backend/cuda/kernels/float_product_arguments.h"
#include "backend/cuda/step_runner.h"

namespace lockstep::cuda {

FloatProductArgs prepare_float_product(Gpu& gpu, StepRunner& runner, const DeviceRows& in, const Vector& matrix,
                                       DeviceRows& out);
void launch_float_product(Gpu& gpu, const FloatProductArgs& args);

}  // namespace lockstep::cuda
