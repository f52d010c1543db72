// The conditions under which the weights are replaced, or leave the device for a while.
#include <map>
#include <memory>
#include <string_view>
#include <utility>
#include <vector>

#include "base/units.h"
#include "model/updates/live_weights.h"
#include "verify/verifier.h"

namespace lockstep {
namespace {

const EngineOptions kCaching{.speculation = Speculation::kOff};

// Other weights in the model's own memory: each matrix is that of an earlier layer, where one has its layout, and each
// vector is a little larger.
class ShiftedLayers final : public WeightSource {
 public:
  explicit ShiftedLayers(const ModelWeights& weights) : weights_(weights) {}

  MatrixView matrix(const TensorSpec& spec, int expert) override {
    const MatrixView& own = weights_.matrix(spec.key(), expert);
    const MatrixView* earlier = std::exchange(latest_[{spec.name, expert}], &own);
    return earlier != nullptr && have_same_layout(*earlier, own) ? *earlier : own;
  }
  std::vector<float> vector(const TensorSpec& spec) override {
    std::vector<float> values = weights_.vector(spec.key());
    for (float& value : values) value *= 1.0625F;
    return values;
  }

 private:
  const ModelWeights& weights_;
  std::map<std::pair<std::string_view, int>, const MatrixView*> latest_;
};

void generate_a_little(Trial& trial) {
  const int64_t target = trial.statistics().generated_tokens + 12;
  trial.scheduler().run_until([&] { return trial.statistics().generated_tokens >= target; });
}

}  // namespace

void Verifier::check_weights(Executor& executor, LiveWeights& weights, const Model& model) {
  WeightUpdate own;
  try {
    own = weights.check(model);
  } catch (const UsageError& refusal) {
    return pass_over("weight update", refusal.what());  // A load lets some NaNs pass that an update does not.
  }
  check_update(executor, weights, model, own);
  check_sleep(executor, weights, nullptr);
  check_sleep(executor, weights, &own);
}

// The other weights fill the prefix cache with the same prompts, so that any use of it afterwards would show.
void Verifier::check_update(Executor& executor, LiveWeights& weights, const Model& model, const WeightUpdate& own) {
  ShiftedLayers shifted(*model.weights);
  Model other = model;
  other.weights = std::make_shared<ModelWeights>(model.weights->specs(), shifted);
  const uint64_t hash = weights.hash();

  Trial trial(executor, kCaching, baseline_);
  trial.scheduler().change_weights([&] { weights.apply(weights.check(other)); });
  trial.run(Trial::kUncompared, short_request(0));
  const auto& [position, first] = *trial.observed().begin();
  const bool differed = first.logits_hash != baseline_[0].at(position).logits_hash && weights.hash() != hash;
  trial.scheduler().change_weights([&] { weights.apply(own); });
  for (const int index : kFew) trial.add(index, short_request(index));
  trial.finish();
  conclude("weight update", trial, differed && weights.hash() == hash,
           fmt::format("other weights gave {} bits; back in place, the hash is {}", differed ? "other" : "the same",
                       weights.hash() == hash ? "the first again" : "another"));
}

// With `own` the weights are dropped, and come back by an update that the replies span.
void Verifier::check_sleep(Executor& executor, LiveWeights& weights, const WeightUpdate* own) {
  Trial trial(executor, kCaching, baseline_);
  for (const int index : kFew) trial.add(index, short_request(index));
  generate_a_little(trial);
  int64_t bytes = 0;
  trial.scheduler().change_weights([&] {
    bytes = weights.sleep(own == nullptr ? SleepLevel::kParkWeights : SleepLevel::kDropWeights);
    weights.wake_weights();
    if (own != nullptr) weights.apply(*own);
    weights.wake_cache();
  });
  const int64_t interrupted = trial.statistics().preemptions;
  trial.finish();
  conclude(own == nullptr ? "sleep, level 1" : "sleep, level 2", trial, interrupted > 0 && weights.obstacle().empty(),
           fmt::format("{} given back; {} replies went on after {}", format_bytes(bytes), interrupted,
                       own == nullptr ? "waking" : "an update"));
}

}  // namespace lockstep
