#include "model/weights/weight_table.h"

#include <utility>

#include "base/progress.h"

namespace lockstep {
namespace {

// It reads the model's files in place. An update's memory does not last, so a shard that one brings is copied.
struct LoadedTable final : HostTable {
  explicit LoadedTable(std::vector<MatrixView> stored) : copies(stored.size()) { shards = std::move(stored); }

  void refill(const std::vector<MatrixView>& given) {
    for (size_t index = 0; index < given.size(); ++index) {
      if (given[index].residence == Residence::kKept) continue;
      MatrixView& shard = shards[index] = given[index];
      const auto [values, scales] = stored_spans(shard);
      std::vector<uint8_t>& copy = copies[index];
      copy.assign(values.begin(), values.end());
      copy.insert(copy.end(), scales.begin(), scales.end());
      shard.data = copy.data();
      if (!scales.empty()) shard.scales.data = copy.data() + values.size();
      shard.file_backed = false;
    }
  }

  std::vector<std::vector<uint8_t>> copies;
};

}  // namespace

WeightTable::WeightTable(const Blueprint& blueprint, Allocator& allocator, const MemoryPlan& plan)
    : recipes_(blueprint.weights),
      layers_(blueprint.weight_layers),
      allocator_(allocator),
      resident_experts_(plan.resident_experts),
      experts_from_disk_(plan.experts_from_disk),
      resources_(recipes_.size()) {}

void WeightTable::make(const ModelWeights& weights) {
  ProgressBar progress("Loading weights", recipes_.size());
  for (size_t index = 0; index < recipes_.size(); ++index, progress.advance()) fill(weights, index);
}

bool WeightTable::refill(const ModelWeights& weights, const std::set<int>& layers) {
  // The parts of a layer's block-diagonal matrices are new or kept together.
  std::set<int> keep_grouped;
  for (const TensorSpec& spec : weights.specs()) {
    if (spec.use == Use::kGrouped && weights.matrix(spec.key()).residence == Residence::kKept)
      keep_grouped.insert(spec.layer);
  }
  bool arguments_changed = false;
  for (size_t index = 0; index < recipes_.size(); ++index) {
    const bool is_kept =
        std::holds_alternative<GroupedRecipe>(recipes_[index]) && keep_grouped.contains(layers_[index]);
    if (layers.contains(layers_[index]) && !is_kept) arguments_changed |= fill(weights, index);
  }
  return arguments_changed;
}

bool WeightTable::fill(const ModelWeights& weights, size_t index) {
  std::unique_ptr<Resource>& place = resources_[index];
  const auto put = [&](const auto& source, const auto& make) {
    using Made = typename decltype(make(source))::element_type;
    if (place) return allocator_.refill(static_cast<Made&>(*place), source);
    place = make(source);
  };
  const WeightRecipe& recipe = recipes_[index];
  if (const auto* matrix = std::get_if<Recipe<MatrixSource>>(&recipe)) {
    put((*matrix)(weights), [&](const auto& source) { return allocator_.make_matrix(source); });
  } else if (const auto* vector = std::get_if<VectorRecipe>(&recipe)) {
    put(vector->values(weights), [&](const auto& values) { return allocator_.make_vector(values); });
  } else if (const auto* grouped = std::get_if<GroupedRecipe>(&recipe)) {
    put(grouped->values(weights), [&](const auto& values) { return allocator_.make_grouped(grouped->shape, values); });
  } else if (const auto* experts = std::get_if<Recipe<ExpertsSource>>(&recipe)) {
    ExpertsSource placed = (*experts)(weights);
    placed.resident = resident_experts_;
    placed.from_disk = experts_from_disk_;
    put(placed, [&](const auto& source) { return allocator_.make_experts(source); });
  } else if (const auto* table = std::get_if<Recipe<std::vector<MatrixView>>>(&recipe)) {
    if (place) static_cast<LoadedTable&>(*place).refill((*table)(weights));
    if (!place) place = std::make_unique<LoadedTable>((*table)(weights));
  } else {
    if (!place) place = std::make_unique<Arguments>();
    const std::vector<float>& values = weights.vector(std::get<TensorKey>(recipe));
    return std::exchange(static_cast<Arguments&>(*place).values, values) != values;
  }
  return false;
}

std::vector<Resource*> WeightTable::resources() const {
  std::vector<Resource*> pointers;
  pointers.reserve(resources_.size());
  for (const auto& resource : resources_) pointers.push_back(resource.get());
  return pointers;
}

}  // namespace lockstep
