#pragma once

#include <memory>

#include "backend/backend.h"
#include "model/executor.h"
#include "model/memory_plan.h"
#include "model/model.h"

namespace lockstep {

// Puts the weights and the planned cache on the back end, which must outlive the executor. `model` need not.
std::unique_ptr<Executor> load_executor(const Model& model, Backend& backend, const MemoryPlan& plan);

}  // namespace lockstep
