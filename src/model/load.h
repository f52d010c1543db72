#pragma once

#include <memory>
#include <set>
#include <vector>

#include "backend/backend.h"
#include "model/executor.h"
#include "model/memory_plan.h"
#include "model/model.h"

namespace lockstep {

class ModelExecutor : public Executor {
 public:
  // What it holds on its back end.
  struct Holdings {
    std::vector<Resource*> trunk_weights;
    std::vector<Resource*> draft_weights;
    std::vector<Resource*> working_memory;  // the cache and the rows
  };

  // Replaces the weights of some layers in place, with no step outstanding. LiveWeights checks that they fit.
  virtual void refill(const ModelWeights& weights, const std::set<int>& layers) = 0;
  virtual Holdings holdings() const = 0;
};

// Puts the weights and the planned cache on the back end, which must outlive the executor. `model` need not.
std::unique_ptr<ModelExecutor> load_executor(const Model& model, Backend& backend, const MemoryPlan& plan);

}  // namespace lockstep
