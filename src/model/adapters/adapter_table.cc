#include "model/adapters/adapter_table.h"

#include <set>
#include <utility>

#include "base/error.h"

namespace lockstep {

AdapterTable::AdapterTable(std::vector<AdaptableMatrix> matrices, std::span<Resource* const> weights,
                           Allocator& allocator, int slots, int rank)
    : matrices_(std::move(matrices)), allocator_(&allocator) {
  if (slots == 0) matrices_.clear();
  for (const AdaptableMatrix& matrix : matrices_) {
    resources_.push_back(allocator.make_adapters(matrix.shape(slots, rank)));
    static_cast<Matrix*>(weights[matrix.weight])->adapters = resources_.back().get();
  }
}

void AdapterTable::fill(int slot, const Adapter& adapter, Stage stage) {
  std::set<TensorKey> applied;
  for (size_t index = 0; index < matrices_.size(); ++index) {
    std::vector<LowRankUpdate> updates;
    for (const TensorKey& key : matrices_[index].parts) {
      LowRankUpdate& update = updates.emplace_back();
      const auto found = adapter.updates.find(key);
      if (found == adapter.updates.end()) continue;
      update = {found->second.rank, found->second.scale, found->second.a, found->second.b};
      applied.insert(key);
    }
    allocator_->refill(*resources_[index], slot, updates);
  }
  for (const auto& [key, update] : adapter.updates) {
    const bool is_own = key.layer == kNoLayer || stage.holds(key.layer);
    if (is_own && !applied.contains(key)) fail("the adapter was read for another model");
  }
}

}  // namespace lockstep
