#pragma once

#include <memory>

#include "backend/backend.h"
#include "model/executor.h"
#include "model/memory_plan.h"
#include "model/model.h"

namespace lockstep {

class ModelExecutor : public Executor {
 public:
  // Takes the weights of a model with the same description and types, in place, with no step outstanding. Afterwards
  // the bits are those of a fresh load, but the cache still holds what the old weights computed. Any other model is
  // an Error, and changes nothing.
  virtual void refill(const Model& model) = 0;
};

// Puts the weights and the planned cache on the back end, which must outlive the executor. `model` need not.
std::unique_ptr<ModelExecutor> load_executor(const Model& model, Backend& backend, const MemoryPlan& plan);

}  // namespace lockstep
