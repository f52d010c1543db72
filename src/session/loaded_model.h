#pragma once

#include <memory>
#include <string>

#include "backend/devices.h"
#include "engine/engine_options.h"
#include "model/load.h"
#include "model/memory_plan.h"
#include "model/model.h"
#include "session/activations.h"
#include "session/deployment.h"

namespace lockstep {

class LiveWeights;

struct ModelOptions {
  // A GGUF file, a Hugging Face folder or hf:owner/repo[:quant]; with `twin.format`, a config.json.
  std::string model;
  TwinOptions twin;
  BackendOptions backend{.activation_bits = kActivationsOfCheckpoint};
  LoadOptions load;
  TowerOptions tower;
};

// Downloads the model if it must, and reads its headers.
Model find_model(const ModelOptions& options);

// A modest LoadOptions::host_cache_bytes for a long-running front.
int64_t serving_host_cache_bytes();

// A model's weights and cache on one back end or several.
struct LoadedModel {
  // Logs the memory plan before it reads any weight. What the back end cannot run is refused here.
  LoadedModel(Model opened, const BackendOptions& backend_options, const LoadOptions& load_options);
  ~LoadedModel();

  // Leaves out what does not pay on this back end.
  EngineOptions suit(EngineOptions options) const;

  Model model;
  const Deployment deployment;
  Backend* const backend;  // the first; all have its numerics
  const MemoryPlan plan;   // of all together
  std::unique_ptr<ModelExecutor> executor;
  std::unique_ptr<LiveWeights> weights;
  uint64_t hash = 0;  // of the model as it was loaded, for fingerprint()
};

}  // namespace lockstep
