#include "engine/engine.h"

#include <chrono>
#include <utility>

#include "engine/mask_threads.h"
#include "engine/scheduler.h"

namespace lockstep {
namespace {

// Between two portions for the cache folder, when there is nothing else to do.
constexpr std::chrono::milliseconds kSavingPause{1};

}  // namespace

PauseMode pause_mode(std::string_view name) {
  if (name == "abort") return PauseMode::kAbort;
  if (name == "wait") return PauseMode::kWait;
  if (name != "keep") fail<UsageError>("the mode must be abort, wait or keep, not \"{:.100}\"", name);
  return PauseMode::kKeep;
}

Engine::Engine(Executor& executor, const EngineOptions& options, std::string fingerprint)
    : mask_threads_(std::make_unique<MaskThreads>(options.mask_threads_per_request)),
      scheduler_(std::make_unique<Scheduler>(executor, options, make_drafters(options.speculation, executor),
                                             steady_seconds, mask_threads_.get())),
      queue_limit_(options.queue_limit),
      versions_{{.fingerprint = std::move(fingerprint)}},
      statistics_(scheduler_->statistics()),
      thread_([this] { serve(); }) {}

Engine::~Engine() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = draining_ = true;
  }
  wake();
  thread_.join();
}

int Engine::context() const { return scheduler_->context(); }
int Engine::vocabulary() const { return scheduler_->vocabulary(); }
int Engine::max_sequences() const { return scheduler_->max_sequences(); }
const RoutingShape& Engine::routing() const { return scheduler_->routing(); }
void Engine::validate(const Request& request) const { scheduler_->validate(request); }

const WeightsVersion& Engine::weights() const {
  const std::lock_guard lock(mutex_);
  return versions_.back();
}

RequestId Engine::submit(Request request, EventSink sink, Queueing queueing) {
  validate(request);
  const std::lock_guard lock(mutex_);
  if (device_failure_) throw Error(*device_failure_);
  if (draining_) fail<EngineBusy>("the engine is shutting down");
  if (queueing == Queueing::kWithinLimit) {
    if (!obstacle_.empty()) throw EnginePaused(obstacle_);
    if (pause_ && pause_ != PauseMode::kKeep) throw EnginePaused("generation is paused; resume it");
  }
  // Requests that a free place is about to take are not queueing.
  const int free_places = max_sequences() - statistics_.running_sequences;
  const bool limited = queue_limit_ > 0 && queueing == Queueing::kWithinLimit;
  if (limited && !waiting_.allows(request.tenant, 1, int64_t{queue_limit_} + free_places)) {
    fail<EngineBusy>("the queue is full: {} requests are waiting", queue_limit_);
  }
  waiting_.add(request.tenant, 1);
  arrivals_.push_back({++last_id_, std::move(request), std::move(sink)});
  busy_ = true;
  wake();
  return last_id_;
}

void Engine::cancel_choice(RequestId id, std::optional<int> choice) {
  const std::lock_guard lock(mutex_);
  if (!busy_) return;
  cancellations_.emplace_back(id, choice);
  wake();
}

void Engine::change_weights(const std::function<void()>& change) {
  call([&] { scheduler_->change_weights(change); });
}

void Engine::set_weights(WeightsVersion version) {
  const std::lock_guard lock(mutex_);
  const WeightsVersion& latest = versions_.back();
  if (version.name == latest.name && version.fingerprint == latest.fingerprint) return;
  scheduler_->set_weights(versions_.emplace_back(std::move(version)));
}

void Engine::set_obstacle(std::string obstacle) {
  const std::lock_guard lock(mutex_);
  obstacle_ = std::move(obstacle);
}

void Engine::pause(PauseMode mode) {
  {
    std::unique_lock lock(mutex_);
    pause_ = mode;
    if (mode == PauseMode::kWait) {
      // Requests that an earlier pause has kept must run to finish.
      frozen_ = false;
      wake();
      quiet_.wait(lock, [&] { return !busy_ || pause_ != mode || is_frozen(); });
      if (pause_ != mode) return;
    }
  }
  call([&] {
    scheduler_->collect_all();
    if (mode == PauseMode::kAbort) scheduler_->cancel_all(FinishReason::kAborted);
    const std::lock_guard lock(mutex_);
    frozen_ = pause_.has_value();
  });
}

void Engine::resume() {
  const std::lock_guard lock(mutex_);
  pause_.reset();
  frozen_ = false;
  quiet_.notify_all();
  wake();
}

bool Engine::is_paused() const {
  const std::lock_guard lock(mutex_);
  return pause_.has_value();
}

bool Engine::stands_still() const {
  const std::lock_guard lock(mutex_);
  return is_frozen();
}

// Runs `work` on the engine's thread, between two calls of advance().
void Engine::call(const std::function<void()>& work) {
  std::unique_lock lock(mutex_);
  if (stopping_) fail<EngineBusy>("the engine is shutting down");
  std::future<void> done = changes_.emplace_back(work).get_future();
  busy_ = true;
  wake();
  lock.unlock();
  done.get();
}

void Engine::drain() {
  std::unique_lock lock(mutex_);
  draining_ = true;
  quiet_.wait(lock, [&] { return !busy_; });
}

EngineStatistics Engine::statistics() const {
  const std::lock_guard lock(mutex_);
  EngineStatistics statistics = statistics_;
  statistics.waiting_requests = static_cast<int>(waiting_.total());
  return statistics;
}

std::optional<std::string> Engine::device_failure() const {
  const std::lock_guard lock(mutex_);
  return device_failure_;
}

// The engine's thread sleeps either for want of requests, or for want of a mask.
void Engine::wake() {
  wake_.notify_one();
  mask_threads_->interrupt();
}

void Engine::serve() {
  scheduler_->set_weights(weights());
  for (bool stopping = false; !stopping;) {
    std::unique_lock lock(mutex_);
    if (scheduler_->idle() && arrivals_.empty() && changes_.empty()) {
      busy_ = false;
      quiet_.notify_all();
      const auto has_work = [&] { return busy_ || stopping_; };
      if (scheduler_->has_unsaved() && !is_frozen()) {
        wake_.wait_for(lock, kSavingPause, has_work);
      } else {
        wake_.wait(lock, has_work);
      }
    } else if (is_frozen()) {
      quiet_.notify_all();
      wake_.wait(lock, [&] {
        return !is_frozen() || stopping_ || !arrivals_.empty() || !cancellations_.empty() || !changes_.empty();
      });
    }
    stopping = stopping_;
    auto arrivals = std::exchange(arrivals_, {});
    const auto cancellations = std::exchange(cancellations_, {});
    auto changes = std::exchange(changes_, {});
    lock.unlock();

    for (Arrival& arrival : arrivals) scheduler_->add(arrival.id, std::move(arrival.request), std::move(arrival.sink));
    for (const auto& [id, choice] : cancellations) scheduler_->cancel(id, choice);
    if (stopping) scheduler_->cancel_all();
    for (std::packaged_task<void()>& change : changes) change();
    if (!arrivals.empty() || !cancellations.empty()) publish();
    if (!stands_still()) scheduler_->advance();
    publish();
  }
  scheduler_->save_all();
}

// Statistics come first, so that whoever sees a request end also sees its memory released.
void Engine::publish() {
  {
    const std::lock_guard lock(mutex_);
    statistics_ = scheduler_->statistics();
    device_failure_ = scheduler_->device_failure();
    waiting_ = scheduler_->waiting_requests();
    for (const Arrival& arrival : arrivals_) waiting_.add(arrival.request.tenant, 1);
  }
  scheduler_->deliver_events();
}

}  // namespace lockstep
