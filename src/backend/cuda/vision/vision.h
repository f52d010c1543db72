#pragma once

#include <memory>

#include "backend/cuda/runtime/step_runner.h"
#include "backend/vision.h"

namespace lockstep::cuda {

void check_patch_head_size(int size);
std::unique_ptr<VisionOperations> make_vision_operations(Gpu& gpu, StepRunner& runner);

}  // namespace lockstep::cuda
