#pragma once

#include <memory>

#include "backend/devices.h"

namespace lockstep {

// The number of threads and the instruction set change its speed alone.
std::unique_ptr<Backend> make_cpu_backend(const BackendOptions& options);

bool cpu_supports(InstructionSet set);

}  // namespace lockstep
