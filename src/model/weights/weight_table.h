#pragma once

#include <memory>
#include <set>
#include <vector>

#include "backend/allocator.h"
#include "model/memory_plan.h"
#include "model/sublayers/builder.h"

namespace lockstep {

// A model's weights on a back end, each with the recipe that makes it.
class WeightTable {
 public:
  WeightTable(const Blueprint& blueprint, Allocator& allocator, const MemoryPlan& plan);

  void make(const ModelWeights& weights);
  // Replaces those of some layers in place, with tensors of the same shapes and types.
  // Returns whether any Arguments changed, whose old values a recorded step would still hold.
  bool refill(const ModelWeights& weights, const std::set<int>& layers);
  // In the order of the recipes.
  std::vector<Resource*> resources() const;
  int layer_of(size_t index) const { return layers_[index]; }

 private:
  bool fill(const ModelWeights& weights, size_t index);

  std::vector<WeightRecipe> recipes_;
  std::vector<int> layers_;
  Allocator& allocator_;
  int resident_experts_;
  bool experts_from_disk_;
  std::vector<std::unique_ptr<Resource>> resources_;
};

}  // namespace lockstep
