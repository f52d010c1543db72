#pragma once

#include <deque>
#include <string>
#include <vector>

#include "engine/engine.h"
#include "engine/scheduler.h"

namespace lockstep {

inline const EngineOptions kNothingShared{
    .prefix_cache = false, .speculation = Speculation::kOff, .overlap_steps = false};

struct Reply {
  std::vector<OutputToken> tokens;
  FinishReason finish = FinishReason::kNone;
  std::string error;  // only a usage error is kept; others are thrown
};

struct Completion {
  int cached_tokens = 0;
  std::vector<OutputToken> prompt_scores;
  std::vector<Reply> replies;  // one per choice
  std::vector<float> hidden;
  std::vector<uint16_t> prompt_routed_experts;

  void add(Event&& event);
};

// Submits the request and waits for it. A failed step is an Error.
Completion complete(Engine& engine, const Request& request);

// Drives a scheduler step by step and keeps what it reports. A request's id is its place in order of arrival.
class Driver {
 public:
  explicit Driver(Executor& executor, const EngineOptions& options = {}, SecondsClock clock = steady_seconds,
                  MaskRunner* mask_runner = nullptr);

  int add(const Request& request);
  // These check after every step that no page or slot is lost, and throw if a request has failed through
  // no fault of its own.
  void step();
  void step_until_tokens(int id, int count);
  void finish();
  const Completion& run(const Request& request);

  const Completion& operator[](int id) const { return completions_.at(id); }
  int tokens_of(int id) const { return length(completions_.at(id).replies.at(0).tokens); }
  bool ended(int id) const;
  Scheduler& scheduler() { return scheduler_; }
  EngineStatistics statistics() const { return scheduler_.statistics(); }

 private:
  std::deque<Completion> completions_;
  Scheduler scheduler_;
};

Completion run_alone(Executor& executor, const Request& request);

std::vector<TokenId> ids_of(const Reply& reply);
std::vector<TokenId> joined(std::vector<TokenId> first, const std::vector<TokenId>& second);

// Empty if every output agrees in every bit. What was cancelled may stop short.
std::string difference(const Completion& seen, const Completion& alone);

// A grid of seeded embeddings, with the M-RoPE offsets of Qwen3.5.
EmbeddedSpan made_up_image(int picture, int first, int height, int width, int hidden);

// Once reasoning ends with token 0, allows only tokens that differ from the one before by an odd number, and is
// complete after `tokens` of them.
std::function<std::unique_ptr<TokenConstraint>()> alternating_parity(int vocabulary, int tokens);

// Like that, and on reaching token `trap` it goes wrong: with an empty mask, or by throwing from one call.
enum class Mishap : uint8_t { kEmptyMask, kMaskThrows, kAcceptThrows };
std::function<std::unique_ptr<TokenConstraint>()> trapped_parity(int vocabulary, int tokens, TokenId trap,
                                                                 Mishap mishap);

}  // namespace lockstep
