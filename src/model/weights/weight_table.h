#pragma once

#include <memory>
#include <vector>

#include "backend/allocator.h"
#include "model/memory_plan.h"
#include "model/sublayers/builder.h"

namespace lockstep {

// A model's weights on a back end, each with the recipe that makes it.
class WeightTable {
 public:
  WeightTable(std::vector<WeightRecipe> recipes, Allocator& allocator, const MemoryPlan& plan);

  // The first call makes the weights. Later ones, with tensors of the same shapes and types, refill them in place.
  // Returns whether any Arguments changed, whose old values a recorded step would still hold.
  bool fill(const ModelWeights& weights);
  // In the order of the recipes.
  std::vector<Resource*> resources() const;

 private:
  std::vector<WeightRecipe> recipes_;
  Allocator& allocator_;
  int resident_experts_;
  bool experts_from_disk_;
  std::vector<std::unique_ptr<Resource>> resources_;
};

}  // namespace lockstep
