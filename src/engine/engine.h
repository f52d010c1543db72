#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/engine_options.h"
#include "engine/request.h"
#include "engine/statistics.h"

namespace lockstep {

class Executor;

// Serves requests together on a thread of its own. Any thread may call any method.
class Engine {
 public:
  // The executor must outlive the engine, and nothing else may drive it while the engine has work.
  Engine(Executor& executor, const EngineOptions& options);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine();  // cancels whatever is unfinished

  int context() const;  // the most tokens that a prompt and its reply may have together
  int vocabulary() const;
  int max_sequences() const;
  int queue_limit() const;

  // Throws UsageError, naming the field, or ContextOverflow.
  void validate(const Request& request) const;

  // Work that has been accepted once, such as the rest of a list of prompts, is not turned away by a full queue.
  enum class Queueing : uint8_t { kWithinLimit, kAlways };
  // Throws UsageError, ContextOverflow, EngineBusy or the device's failure, and then never calls the sink.
  RequestId submit(Request request, EventSink sink, Queueing queueing = Queueing::kWithinLimit);
  // A choice that has not ended yet ends with kCancelled; a few tokens may arrive first. Unknown ids are ignored.
  void cancel(RequestId id);
  void cancel_choice(RequestId id, int choice);

  // Runs `change` on the engine's thread with no step outstanding, waits for it and throws what it throws. It is for
  // whatever alters the weights or the meaning of an adapter's number: nothing computed before is used again, and
  // unfinished replies go on from their tokens. Not to be called from a sink.
  void change_weights(const std::function<void()>& change);

  // Refuses new requests from now on and returns when the others have ended. Not to be called from a sink.
  void drain();
  EngineStatistics statistics() const;
  // Why the device is lost, if it is. That is for good: every request has then ended, or is about to, with an error.
  std::optional<std::string> device_failure() const;

 private:
  class Worker;
  std::unique_ptr<Worker> worker_;
};

struct Reply {
  std::vector<OutputToken> tokens;
  FinishReason finish = FinishReason::kNone;
};

struct Completion {
  int cached_tokens = 0;
  std::vector<OutputToken> prompt_scores;
  std::vector<Reply> replies;  // one per choice
  std::vector<float> hidden;

  void add(Event&& event);
};

// Submits the requests and waits for them all. A failed step is an Error.
std::vector<Completion> complete(Engine& engine, std::vector<Request> requests);
Completion complete(Engine& engine, Request request);

}  // namespace lockstep
