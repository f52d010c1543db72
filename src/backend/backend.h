#pragma once

#include "backend/allocator.h"
#include "backend/capabilities.h"
#include "backend/diagnostics.h"
#include "backend/step_queue.h"
#include "base/error.h"

namespace lockstep {

// A device that runs models. One thread drives it at a time. Its Operations are reached only inside a step's program.
class Backend : public Capabilities, public Allocator, public StepQueue, public Diagnostics {};

}  // namespace lockstep
