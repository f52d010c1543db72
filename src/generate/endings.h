#pragma once

#include <stop_token>

#include "generate/request.h"
#include "generate/served_model.h"

namespace lockstep {

// The last step of prepare(): settles where a reply may end, so that a constrained one is complete whenever it does.
void set_endings(const ServedModel& model, const GenerationRequest& request, PreparedRequest& prepared,
                 const std::stop_token& stop);

}  // namespace lockstep
