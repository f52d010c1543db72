#pragma once

#include <memory>
#include <vector>

#include "model/memory_plan.h"
#include "model/network.h"

namespace lockstep {

using Resources = std::vector<std::unique_ptr<Resource>>;

// Hands the model's weights to the back end. What the network points to is added to `owned`.
Network load_network(const Model& model, Backend& backend, const MemoryPlan& plan, Resources& owned);

}  // namespace lockstep
