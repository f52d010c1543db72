#include "model/updates/live_weights.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "backend/sleeper.h"
#include "model/vision/loaded_tower.h"

namespace lockstep {
namespace {

using Holdings = ModelExecutor::Holdings;

void wake(const Holdings& holdings, std::span<Resource* const> resources) {
  if (auto* sleeper = dynamic_cast<Sleeper*>(holdings.backend)) sleeper->wake(resources);
}

int64_t put_to_sleep(const Holdings& holdings, SleepLevel level) {
  std::vector<Resource*> parked = holdings.draft_weights;
  std::vector<Resource*> dropped = holdings.working_memory;
  std::vector<Resource*>& trunk = level == SleepLevel::kDropWeights ? dropped : parked;
  trunk.insert(trunk.end(), holdings.trunk_weights.begin(), holdings.trunk_weights.end());
  auto* sleeper = dynamic_cast<Sleeper*>(holdings.backend);
  return sleeper == nullptr ? 0 : sleeper->sleep(parked, dropped);
}

}  // namespace

LiveWeights::LiveWeights(Model model, MatrixHashes hashes, ModelExecutor& executor, int threads)
    : held_(std::move(model)),
      hashes_(std::move(hashes)),
      executor_(executor),
      tower_(executor.holdings().front().tower),
      threads_(threads) {
  held_.weights = without_matrices(*held_.weights);
  held_.source.reset();
}

uint64_t LiveWeights::hash() const {
  return weights_hash(held_.description, *held_.weights, hashes_,
                      tower_ != nullptr ? std::optional(tower_->hash()) : std::nullopt);
}

WeightUpdate LiveWeights::check(std::span<const GivenTensor> tensors) const {
  const std::vector<Holdings> all = executor_.holdings();
  return update_from_tensors(held_, tensors, dynamic_cast<DeviceTensors*>(all.front().backend), all.size() > 1,
                             threads_);
}

void LiveWeights::apply(const WeightUpdate& update) {
  wake_weights();
  for (const auto& [key, hash] : update.hashes) missing_.insert(key);
  executor_.refill(*update.weights, update.layers);
  for (const Holdings& holdings : executor_.holdings()) {
    if (holdings.tower != nullptr) holdings.tower->refill(update.tower);
    if (auto* device = dynamic_cast<DeviceTensors*>(holdings.backend)) device->finish_refills();
  }
  for (const auto& [key, hash] : update.hashes) {
    missing_.erase(key);
    hashes_[key] = hash;
  }
  held_.weights = without_matrices(*update.weights);
}

int64_t LiveWeights::sleep(SleepLevel level) {
  int64_t bytes = 0;
  for (const Holdings& holdings : executor_.holdings()) {
    bytes += put_to_sleep(holdings, level);
    // Should a later device fail, this one sleeps all the same.
    weights_sleep_ = cache_sleeps_ = true;
    if (level != SleepLevel::kDropWeights) continue;
    for (const auto& [key, hash] : hashes_) {
      if (key.first.layer != held_.description.draft_index()) missing_.insert(key);
    }
  }
  return bytes;
}

void LiveWeights::wake_weights() {
  if (!weights_sleep_) return;
  for (Holdings& holdings : executor_.holdings()) {
    std::vector<Resource*>& weights = holdings.trunk_weights;
    weights.insert(weights.end(), holdings.draft_weights.begin(), holdings.draft_weights.end());
    wake(holdings, weights);
  }
  weights_sleep_ = false;
}

void LiveWeights::wake_cache() {
  if (!cache_sleeps_) return;
  for (const Holdings& holdings : executor_.holdings()) wake(holdings, holdings.working_memory);
  cache_sleeps_ = false;
}

std::string LiveWeights::obstacle() const {
  if (is_asleep()) return fmt::format("the model's {} asleep; wake it up", weights_sleep_ ? "weights are" : "cache is");
  if (missing_.empty()) return {};
  const auto& [key, expert] = *missing_.begin();
  const auto spec = std::ranges::find(held_.weights->specs(), key, &TensorSpec::key);
  return fmt::format("{} of the model's matrices were dropped and need an update, such as {}", missing_.size(),
                     tensor_name(held_.description.layout, *spec, expert));
}

}  // namespace lockstep
