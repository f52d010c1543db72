#pragma once

#include <memory>

#include "backend/common/host_steps.h"
#include "backend/vision.h"

namespace lockstep::reference {

std::unique_ptr<VisionOperations> make_vision_operations(HostSteps& steps, int threads);

}  // namespace lockstep::reference
