#pragma once

#include <memory>

#include "backend/backend.h"

namespace lockstep {

// The plain definition of every operation, in FP32, straight from the stored weights. 0 threads uses every core.
std::unique_ptr<Backend> make_reference_backend(int threads = 0);

}  // namespace lockstep
