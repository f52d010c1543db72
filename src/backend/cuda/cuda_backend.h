#pragma once

#include <memory>

#include "backend/devices.h"

namespace lockstep {

std::unique_ptr<Backend> make_cuda_backend(const BackendOptions& options);

}  // namespace lockstep
