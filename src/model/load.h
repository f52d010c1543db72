#pragma once

#include <memory>
#include <set>
#include <vector>

#include "backend/backend.h"
#include "backend/row_transfer.h"
#include "model/executor.h"
#include "model/memory_plan.h"
#include "model/model.h"

namespace lockstep {

struct StageRows;

class LoadedTower;

class ModelExecutor : public Executor {
 public:
  // What it holds on one back end.
  struct Holdings {
    Backend* backend = nullptr;
    std::vector<Resource*> trunk_weights;
    std::vector<Resource*> draft_weights;   // and the vision tower's: those that trainers do not send
    std::vector<Resource*> working_memory;  // the cache and the rows
    LoadedTower* tower = nullptr;
  };

  // Replaces the weights of some layers in place, with no step outstanding. LiveWeights checks that they fit.
  virtual void refill(const ModelWeights& weights, const std::set<int>& layers) = 0;
  // With no step outstanding. The caller may then use those back ends, until it next calls the executor.
  virtual std::vector<Holdings> holdings() = 0;
};

// All of a model, or one stage of it, on one back end. A stage other than the last runs only kTrunkLayers.
class StageExecutor : public ModelExecutor {
 public:
  virtual const StageRows& rows() const = 0;
  virtual RowTransfer& transfer() = 0;
};

// Puts the weights and the planned cache on the back end, which must outlive the executor. `model` need not.
std::unique_ptr<StageExecutor> load_executor(const Model& model, Backend& backend, const MemoryPlan& plan);

}  // namespace lockstep
