#pragma once

#include <memory>

#include "backend/common/host_steps.h"
#include "backend/cpu/runtime/profile.h"
#include "backend/vision.h"

namespace lockstep::cpu {

std::unique_ptr<VisionOperations> make_vision_operations(Processor processor, HostSteps& steps, Profile& profile);

}  // namespace lockstep::cpu
