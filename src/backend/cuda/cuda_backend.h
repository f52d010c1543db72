#pragma once

#include <memory>
#include <string>

#include "backend/devices.h"

namespace lockstep {

// Runs on the first visible GPU.
std::unique_ptr<Backend> make_cuda_backend(const BackendOptions& options);

// Why that GPU cannot be used; empty when it can.
std::string cuda_device_obstacle();

}  // namespace lockstep
