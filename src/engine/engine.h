#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <future>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "engine/engine_options.h"
#include "engine/request.h"
#include "engine/statistics.h"
#include "engine/tenant_usage.h"
#include "model/executor.h"

namespace lockstep {

class MaskThreads;
class Scheduler;

// What a pause does with unfinished requests.
enum class PauseMode : uint8_t {
  kAbort,  // they end with kAborted
  kWait,   // they finish first
  kKeep,   // they stand still, and new ones queue behind them; in the other modes those are refused
};

// "abort", "wait" or "keep". Throws UsageError.
PauseMode pause_mode(std::string_view name);

// Serves requests together on a thread of its own. Any thread may call any method.
class Engine {
 public:
  // The executor must outlive the engine, and nothing else may drive it while the engine has work.
  Engine(Executor& executor, const EngineOptions& options, std::string fingerprint = {});
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine();  // cancels whatever is unfinished, and then waits for any call into a constraint that has begun

  int context() const;  // the most tokens that a prompt and its reply may have together
  int vocabulary() const;
  int max_sequences() const;
  const RoutingShape& routing() const;
  int queue_limit() const { return queue_limit_; }

  // The weights that serve now. The reference lives as long as the engine.
  const WeightsVersion& weights() const;

  // Throws UsageError, naming the field, or ContextOverflow.
  void validate(const Request& request) const;

  // Work that has been accepted once, such as the rest of a list of prompts, is not turned away by a full queue.
  enum class Queueing : uint8_t { kWithinLimit, kAlways };
  // Throws UsageError, ContextOverflow, EngineBusy, EnginePaused or the device's failure, and then never calls the
  // sink.
  RequestId submit(Request request, EventSink sink, Queueing queueing = Queueing::kWithinLimit);
  // A choice that has not ended yet ends with kCancelled; a few tokens may arrive first. Unknown ids are ignored.
  void cancel(RequestId id) { cancel_choice(id, std::nullopt); }
  void cancel_choice(RequestId id, std::optional<int> choice);

  // Runs `change` on the engine's thread with no step outstanding, waits for it and throws what it throws. It is for
  // whatever alters the weights: nothing computed before is used again, and
  // unfinished replies go on from their tokens. Not to be called from a sink.
  void change_weights(const std::function<void()>& change);

  // These two are for a function that change_weights() runs.
  // Names the weights of the tokens that follow. Prompts that were partly scored are scored again from their start.
  void set_weights(WeightsVersion version);
  // While it is not empty no step runs, and new requests are refused with it.
  void set_obstacle(std::string obstacle);

  // Returns once no step is outstanding, and none follows until resume(). Not to be called from a sink.
  void pause(PauseMode mode);
  void resume();
  bool is_paused() const;
  // Whether no step can run until somebody resumes the engine or removes an obstacle.
  bool stands_still() const;

  // Refuses new requests from now on and returns when the others have ended. Not to be called from a sink.
  void drain();
  EngineStatistics statistics() const;
  // Why the device is lost, if it is. That is for good: every request has then ended, or is about to, with an error.
  std::optional<std::string> device_failure() const;

 private:
  struct Arrival {
    RequestId id;
    Request request;
    EventSink sink;
  };

  void call(const std::function<void()>& work);
  bool is_frozen() const { return frozen_ || !obstacle_.empty(); }
  void wake();
  void serve();
  void publish();

  const std::unique_ptr<MaskThreads> mask_threads_;
  const std::unique_ptr<Scheduler> scheduler_;  // other threads ask it only for its limits, which never change
  const int queue_limit_;

  mutable std::mutex mutex_;
  std::condition_variable wake_;
  std::condition_variable quiet_;
  std::vector<Arrival> arrivals_;
  std::vector<std::pair<RequestId, std::optional<int>>> cancellations_;
  std::vector<std::packaged_task<void()>> changes_;
  std::deque<WeightsVersion> versions_;  // the last serves
  EngineStatistics statistics_;
  RequestId last_id_ = 0;
  TenantUsage waiting_;  // requests in the scheduler's queues and in `arrivals_`
  std::optional<std::string> device_failure_;
  std::string obstacle_;
  std::optional<PauseMode> pause_;
  bool frozen_ = false;  // the pause has taken hold
  bool busy_ = false;
  bool draining_ = false;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace lockstep
