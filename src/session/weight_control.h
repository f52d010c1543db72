#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <mutex>
#include <optional>
#include <span>
#include <string>

#include "engine/engine.h"
#include "session/loaded_model.h"

namespace lockstep {

struct GivenTensor;

// What a trainer does to a model that is serving. Any thread may call any method, and calls take turns.
class WeightControl {
 public:
  // `fingerprint` takes a result of model_hash().
  WeightControl(LoadedModel& loaded, Engine& engine, std::function<std::string(uint64_t)> fingerprint);

  // These two throw UsageError for weights that do not fit or are damaged, and the old ones then go on serving.
  // Unfinished replies go on from their tokens. Without a `version`, the new weights go by their fingerprint.
  // `path` is a folder or a GGUF file; empty is the model that was loaded first.
  const WeightsVersion& update(const std::string& path, const std::optional<std::string>& version);
  const WeightsVersion& update(std::span<const GivenTensor> tensors, const std::optional<std::string>& version);
  void rename(const std::string& version);

  // Level 0 only pauses, 1 frees the cache and parks the weights on the host, and 2 drops the weights too.
  void sleep(int level, PauseMode mode);
  // `tags` are "weights", "kv_cache" and "scheduling"; none means all. Returns whether nothing sleeps any more.
  bool wake(std::span<const std::string> tags);
  bool is_asleep() const { return is_asleep_; }

 private:
  void change(const std::function<void()>& work);
  void name_new_weights(const std::optional<std::string>& version);

  LoadedModel& loaded_;
  Engine& engine_;
  const std::function<std::string(uint64_t)> fingerprint_;
  std::mutex turn_;
  std::atomic<bool> is_asleep_ = false;
  bool was_paused_ = false;  // before it slept, and so it stays paused when it wakes
};

}  // namespace lockstep
