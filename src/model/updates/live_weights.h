#pragma once

#include <cstdint>
#include <set>
#include <span>
#include <string>

#include "model/load.h"
#include "model/updates/weight_update.h"

namespace lockstep {

enum class SleepLevel : uint8_t {
  kParkWeights = 1,  // on the host
  kDropWeights = 2,
};

// The weights of a loaded model as they change: it replaces them in place, and gives their memory back for a while.
// One thread uses it at a time. Whatever reaches the back end needs it idle, and leaves the cache's contents stale.
class LiveWeights {
 public:
  // `hashes` are the model's. The executor must outlive this; the model need not.
  LiveWeights(Model model, MatrixHashes hashes, ModelExecutor& executor, int threads);

  // What scan_weights() would give for a folder of these weights.
  uint64_t hash() const;

  // These throw UsageError. Only the second reaches the back end.
  WeightUpdate check(const Model& model) const { return update_from_model(held_, model, threads_); }
  WeightUpdate check(std::span<const GivenTensor> tensors) const;
  // Takes the update that was checked last, and wakes the weights for it. Afterwards the bits are those of a fresh
  // load, and the update's memory is not needed. If the back end fails, the matrices that it brought are missing.
  void apply(const WeightUpdate& update);

  // Returns the bytes that the back end gave back. The MTP head and the vision tower are always parked, since
  // trainers do not send them.
  int64_t sleep(SleepLevel level);
  void wake_weights();
  void wake_cache();
  bool is_asleep() const { return weights_sleep_ || cache_sleeps_; }

  // Why no step can run; empty if one can.
  std::string obstacle() const;

 private:
  Model held_;  // without its matrices
  MatrixHashes hashes_;
  std::set<MatrixKey> missing_;
  ModelExecutor& executor_;
  const LoadedTower* tower_;  // null without one
  int threads_;
  bool weights_sleep_ = false;
  bool cache_sleeps_ = false;
};

}  // namespace lockstep
