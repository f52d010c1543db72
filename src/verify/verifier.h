#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "model/executor.h"
#include "verify/trial.h"

namespace lockstep {

class LiveWeights;
struct Model;
struct TowerShape;
struct WeightUpdate;

struct VerifyOptions {
  uint64_t seed = 0;
  int sequences = 8;         // in the loaded condition; at least 2
  int longest_prompt = 200;  // at least kShortestVerifiedPrompt
  int reply_tokens = 20;     // at least kShortestVerifiedReply
  // More than the executor has slots, which are at least two. With none, their conditions are left out.
  std::vector<std::shared_ptr<const Adapter>> adapters;
};

inline constexpr int kShortestVerifiedPrompt = 80;
inline constexpr int kShortestVerifiedReply = 16;
// The context that a run needs beyond its longest prompt and its reply.
inline constexpr int kVerifyContextSlack = 128;

enum class Verdict : uint8_t {
  kSame,
  kDiffers,
  kDidNotOccur,    // nothing differed, but the run shows no sign of the condition, so it proves nothing
  kNotApplicable,  // the model or the back end has no such feature
};

struct ConditionResult {
  std::string name;
  Verdict verdict = Verdict::kSame;
  int64_t positions = 0;  // whose logits were compared
  std::string evidence;   // that the condition occurred
  std::string difference;

  bool failed() const { return verdict == Verdict::kDiffers || verdict == Verdict::kDidNotOccur; }
};

// Tries to break the promise: runs seeded requests alone, then under each condition, and compares the logits' bits.
class Verifier {
 public:
  using Listener = std::function<void(const ConditionResult&)>;
  Verifier(const VerifyOptions& options, Listener listener);

  // `replayed_steps` counts the steps replayed from a recording; leave it empty for a back end that records none.
  void check_all(Executor& executor, const std::function<int64_t()>& replayed_steps = {});
  // For an executor with a vision tower, which is of that shape.
  void check_images(Executor& executor, const TowerShape& shape);
  // Afterwards: updates and sleep. `weights` are the executor's, and were loaded from `model`.
  void check_weights(Executor& executor, LiveWeights& weights, const Model& model);
  // Afterwards: another load of the same model, whose options must not matter.
  // A `slow` one gets only two short requests.
  void check_variant(Executor& executor, const std::string& name, const std::string& evidence, bool slow);
  // Afterwards: the same model over another number of devices.
  void check_split(Executor& executor, const std::string& name);

  // Of the logits computed alone. With equal options and fingerprints it is the same on every machine.
  std::string digest() const;

 private:
  // The requests that most conditions use: one with each kind of sampling settings.
  static constexpr std::array kFew{0, 1, 2, 3};
  static constexpr int kPenalized = 2;

  void make_requests(const ExecutorFacts& facts);
  Request short_request(int index) const;
  void conclude(const std::string& name, const Trial& trial, bool occurred, const std::string& evidence) const;
  void pass_over(const std::string& name, const std::string& reason) const;

  void run_alone(Executor& executor);
  void check_control(Executor& executor);
  void check_load(Executor& executor, bool everything);
  void check_overlap(Executor& executor);
  void check_late_masks(Executor& executor);
  void check_chunks(Executor& executor, int rows);
  void check_cache(Executor& executor);
  void check_cached_reply(Executor& executor);
  void check_choices(Executor& executor);
  void check_host_tier(Executor& executor);
  void check_drafts(Executor& executor, int draft_length);
  void check_drafter(Executor& executor, Speculation speculation, const std::string& name);
  void check_preemption(Executor& executor, bool prefix_cache);
  void check_graphs(Executor& executor, const std::function<int64_t()>& replayed_steps, bool replay);
  void check_scoring(Executor& executor);
  void check_cached_scores(Executor& executor);
  void check_hidden_states(Executor& executor);
  void check_adapters(Executor& executor);
  void check_update(Executor& executor, LiveWeights& weights, const Model& model, const WeightUpdate& own);
  void check_sleep(Executor& executor, LiveWeights& weights, const WeightUpdate* own);

  VerifyOptions options_;
  Listener listener_;
  std::vector<Request> requests_;
  Baseline baseline_;
};

}  // namespace lockstep
