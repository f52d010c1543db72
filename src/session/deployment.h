// The devices that a model runs on: one, those that the options name, or as many GPUs as it needs.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "backend/devices.h"
#include "backend/factory/factory.h"
#include "model/load.h"

namespace lockstep {

// Tests put GPUs of their own here.
struct Machine {
  std::function<std::unique_ptr<Backend>(const BackendOptions&)> make = make_backend;
  std::function<std::vector<int>()> gpus = usable_gpus;
};

// Back ends that hold nothing yet, each with the plan of its stage.
struct Deployment {
  std::vector<std::unique_ptr<Backend>> backends;
  std::vector<int> gpus;  // of each; none on the host
  std::vector<MemoryPlan> stages;

  bool is_split() const { return backends.size() > 1; }
  // For people, such as "NVIDIA L4 + NVIDIA L4".
  std::string hardware() const;
  // A line for each stage of a split model: its device, its layers and its memory.
  std::vector<std::string> describe_stages(const Model& model) const;
  // It must outlive the executor.
  std::unique_ptr<ModelExecutor> load(const Model& model, int micro_batch_rows) const;
};

// Reads no weight. Throws as plan_memory does, and refuses devices that would not give the same bits.
Deployment deploy(const Model& model, const BackendOptions& backend, const LoadOptions& load,
                  const Machine& machine = {});

// The same, but text comes first: it takes the model's vision tower away, with a warning, if the device cannot run it
// or has too little memory for it. One that --mmproj names stays.
Deployment deploy_fitting_tower(Model& model, const BackendOptions& backend, const LoadOptions& load,
                                const Machine& machine = {});

}  // namespace lockstep
