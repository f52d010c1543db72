// Which layers go to which device, and a cache of one size on all of them.
#pragma once

#include <span>
#include <vector>

#include "model/memory_plan.h"

namespace lockstep {

struct StageDevice {
  const Capabilities* backend = nullptr;
  int sharers = 1;  // stages that draw on its memory, this one included
};

// The smallest runs of layers that a cut may fall between.
std::vector<Stage> indivisible_stages(const ModelDescription& description);

// A plan for each device, in order. Layers are shared out in proportion to free memory, and `memory_limit` holds for
// each real device. Throws as plan_memory does.
std::vector<MemoryPlan> plan_stages(const Model& model, std::span<const StageDevice> devices,
                                    const LoadOptions& options);

// For reports: the whole model's shape, with the stages' bytes added up.
MemoryPlan total_plan(const Model& model, std::span<const MemoryPlan> stages);

}  // namespace lockstep
