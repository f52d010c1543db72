#pragma once

#include <string>

#include "base/json.h"
#include "model/memory_plan.h"
#include "model/model.h"

namespace lockstep {

// What `info` shows, for programs and for people.
Json report_json(const Model& model, const MemoryPlan& plan, const BackendInfo& backend,
                 const std::string& fingerprint);
std::string report_text(const Model& model);

}  // namespace lockstep
