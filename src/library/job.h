#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "generate/generation.h"
#include "lockstep/llm.h"

namespace lockstep {

// Makes JobResult::pooled.
using Pooler = std::function<std::vector<std::vector<float>>(const Transcript&)>;

// `request` has one prompt, unless it is pooled. The job holds `owner`, which must keep the generator alive.
Job start_job(Generator& generator, const RoutingShape& routing, PreparedRequest request,
              std::shared_ptr<const void> owner, Pooler pool = {});

}  // namespace lockstep
