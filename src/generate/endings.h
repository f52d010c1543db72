#pragma once

#include <stop_token>

#include "generate/request.h"
#include "generate/served_model.h"

namespace lockstep {

// The last step of prepare(): settles where the request's stop strings and stop tokens may end a reply.
void set_endings(const ServedModel& model, const GenerationRequest& request, PreparedRequest& prepared,
                 const std::stop_token& stop);

}  // namespace lockstep
