#pragma once

#include <memory>

#include "generate/generation.h"
#include "lockstep/llm.h"

namespace lockstep {

// `request` has one prompt. The job holds `owner`, which must keep the generator alive.
Job start_job(Generator& generator, const RoutingShape& routing, PreparedRequest request,
              std::shared_ptr<const void> owner);

}  // namespace lockstep
