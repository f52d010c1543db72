#include "session/weight_control.h"

#include <algorithm>
#include <utility>

#include "base/log.h"
#include "base/units.h"
#include "model/fingerprint.h"
#include "model/updates/live_weights.h"

namespace lockstep {
namespace {

constexpr size_t kMaxVersionBytes = 256;

void check_version(const std::optional<std::string>& version) {
  if (version && (version->empty() || version->size() > kMaxVersionBytes)) {
    fail<UsageError>("a weight version must have from 1 to {} bytes", kMaxVersionBytes);
  }
}

Model open_update(const std::string& path) try { return open_model(path); } catch (const Error& refusal) {
  throw UsageError(refusal.what());
}

}  // namespace

WeightControl::WeightControl(LoadedModel& loaded, Engine& engine, std::function<std::string(uint64_t)> fingerprint)
    : loaded_(loaded), engine_(engine), fingerprint_(std::move(fingerprint)) {}

// Whether or not the work succeeds, the engine learns before its next step whether the model can run.
void WeightControl::change(const std::function<void()>& work) {
  engine_.change_weights([&] {
    try {
      work();
    } catch (...) {
      engine_.set_obstacle(loaded_.weights->obstacle());
      throw;
    }
    engine_.set_obstacle(loaded_.weights->obstacle());
  });
}

void WeightControl::name_new_weights(const std::optional<std::string>& version) {
  const std::string fingerprint = fingerprint_(
      model_hash(loaded_.model, loaded_.weights->hash(), loaded_.plan.shape.kv_type, loaded_.backend->info()));
  engine_.set_weights({version.value_or(fingerprint), fingerprint});
}

const WeightsVersion& WeightControl::update(const std::string& path, const std::optional<std::string>& version) {
  check_version(version);
  const std::lock_guard turn(turn_);
  const Model& first = loaded_.model;
  // The old weights serve while the new ones are read for the first time.
  const WeightUpdate update =
      loaded_.weights->check(path.empty() && first.is_twin() ? first : open_update(path.empty() ? first.path : path));
  change([&] {
    loaded_.weights->apply(update);
    name_new_weights(version);
  });
  log_info("serving new weights ({})", engine_.weights().fingerprint);
  return engine_.weights();
}

const WeightsVersion& WeightControl::update(std::span<const GivenTensor> tensors,
                                            const std::optional<std::string>& version) {
  check_version(version);
  const std::lock_guard turn(turn_);
  change([&] {
    loaded_.weights->apply(loaded_.weights->check(tensors));
    name_new_weights(version);
  });
  return engine_.weights();
}

void WeightControl::rename(const std::string& version) {
  check_version(version);
  const std::lock_guard turn(turn_);
  change([&] { engine_.set_weights({version, engine_.weights().fingerprint}); });
}

void WeightControl::sleep(int level, PauseMode mode) {
  if (level < 0 || level > 2) fail<UsageError>("the level of sleep must be 0, 1 or 2, not {}", level);
  const std::lock_guard turn(turn_);
  if (!is_asleep_) was_paused_ = engine_.is_paused();
  engine_.pause(mode);
  try {
    if (level > 0) {
      change([&] {
        log_info("asleep; {} were given back", format_bytes(loaded_.weights->sleep(static_cast<SleepLevel>(level))));
      });
    }
  } catch (const Error&) {
    if (!is_asleep_ && !was_paused_) engine_.resume();
    throw;
  }
  is_asleep_ = true;
}

bool WeightControl::wake(std::span<const std::string> tags) {
  for (const std::string& tag : tags) {
    if (tag != "weights" && tag != "kv_cache" && tag != "scheduling") {
      fail<UsageError>("a tag must be weights, kv_cache or scheduling, not \"{:.100}\"", tag);
    }
  }
  const auto has = [&](std::string_view tag) { return tags.empty() || std::ranges::count(tags, tag) > 0; };
  const std::lock_guard turn(turn_);
  LiveWeights& weights = *loaded_.weights;
  if (weights.is_asleep()) {
    change([&] {
      if (has("weights")) weights.wake_weights();
      if (has("kv_cache")) weights.wake_cache();
    });
  }
  if (weights.is_asleep()) return false;
  if (is_asleep_.exchange(false) && !was_paused_) engine_.resume();
  return true;
}

}  // namespace lockstep
