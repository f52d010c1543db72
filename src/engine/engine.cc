#include "engine/engine.h"

#include <utility>

#include "engine/mask_threads.h"
#include "engine/scheduler.h"

namespace lockstep {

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
  std::unique_lock lock(mutex_);
  if (stopping_) fail<EngineBusy>("the engine is shutting down");
  std::future<void> done = changes_.emplace_back([&] { scheduler_->change_weights(change); }).get_future();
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
  for (bool stopping = false; !stopping;) {
    std::unique_lock lock(mutex_);
    if (scheduler_->idle() && arrivals_.empty() && changes_.empty()) {
      busy_ = false;
      quiet_.notify_all();
      wake_.wait(lock, [&] { return busy_ || stopping_; });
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
    scheduler_->advance();
    publish();
  }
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
