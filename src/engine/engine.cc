#include "engine/engine.h"

#include <condition_variable>
#include <future>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>

#include "engine/scheduler.h"

namespace lockstep {

class Engine::Worker {
 public:
  Worker(Executor& executor, const EngineOptions& options)
      : scheduler_(executor, options),
        queue_limit_(options.queue_limit),
        statistics_(scheduler_.statistics()),
        thread_([this] { serve(); }) {}

  void stop() {
    {
      const std::lock_guard lock(mutex_);
      stopping_ = draining_ = true;
    }
    wake_.notify_one();
    thread_.join();
  }

  // Other threads may ask it only for its limits, which never change.
  const Scheduler& scheduler() const { return scheduler_; }
  int queue_limit() const { return queue_limit_; }

  RequestId submit(Request request, EventSink sink, Queueing queueing) {
    scheduler_.validate(request);
    const std::lock_guard lock(mutex_);
    if (device_failure_) throw Error(*device_failure_);
    if (draining_) fail<EngineBusy>("the engine is shutting down");
    // Requests that a free place is about to take are not queueing.
    const int free_places = scheduler_.max_sequences() - statistics_.running_sequences;
    const bool limited = queue_limit_ > 0 && queueing == Queueing::kWithinLimit;
    if (limited && !waiting_.allows(request.tenant, 1, int64_t{queue_limit_} + free_places)) {
      fail<EngineBusy>("the queue is full: {} requests are waiting", queue_limit_);
    }
    waiting_.add(request.tenant, 1);
    arrivals_.push_back({++last_id_, std::move(request), std::move(sink)});
    busy_ = true;
    wake_.notify_one();
    return last_id_;
  }

  void cancel(RequestId id, std::optional<int> choice) {
    const std::lock_guard lock(mutex_);
    if (busy_) cancellations_.emplace_back(id, choice);
  }

  std::future<void> change_weights(const std::function<void()>& change) {
    const std::lock_guard lock(mutex_);
    if (stopping_) fail<EngineBusy>("the engine is shutting down");
    busy_ = true;
    wake_.notify_one();
    return changes_.emplace_back([this, change] { scheduler_.change_weights(change); }).get_future();
  }

  void drain() {
    std::unique_lock lock(mutex_);
    draining_ = true;
    quiet_.wait(lock, [&] { return !busy_; });
  }

  EngineStatistics statistics() const {
    const std::lock_guard lock(mutex_);
    EngineStatistics statistics = statistics_;
    statistics.waiting_requests = static_cast<int>(waiting_.total());
    return statistics;
  }

  std::optional<std::string> device_failure() const {
    const std::lock_guard lock(mutex_);
    return device_failure_;
  }

 private:
  struct Arrival {
    RequestId id;
    Request request;
    EventSink sink;
  };

  void serve() {
    for (bool stopping = false; !stopping;) {
      std::unique_lock lock(mutex_);
      if (scheduler_.idle() && arrivals_.empty() && changes_.empty()) {
        busy_ = false;
        quiet_.notify_all();
        wake_.wait(lock, [&] { return busy_ || stopping_; });
      }
      stopping = stopping_;
      auto arrivals = std::exchange(arrivals_, {});
      const auto cancellations = std::exchange(cancellations_, {});
      auto changes = std::exchange(changes_, {});
      lock.unlock();

      for (Arrival& arrival : arrivals) scheduler_.add(arrival.id, std::move(arrival.request), std::move(arrival.sink));
      for (const auto& [id, choice] : cancellations) scheduler_.cancel(id, choice);
      if (stopping) scheduler_.cancel_all();
      for (std::packaged_task<void()>& change : changes) change();
      if (!arrivals.empty() || !cancellations.empty()) publish();
      scheduler_.advance();
      publish();
    }
  }

  // Statistics come first, so that whoever sees a request end also sees its memory released.
  void publish() {
    {
      const std::lock_guard lock(mutex_);
      statistics_ = scheduler_.statistics();
      device_failure_ = scheduler_.device_failure();
      waiting_ = scheduler_.waiting_requests();
      for (const Arrival& arrival : arrivals_) waiting_.add(arrival.request.tenant, 1);
    }
    scheduler_.deliver_events();
  }

  Scheduler scheduler_;
  const int queue_limit_;

  mutable std::mutex mutex_;
  std::condition_variable wake_;
  std::condition_variable quiet_;
  std::vector<Arrival> arrivals_;
  std::vector<std::pair<RequestId, std::optional<int>>> cancellations_;
  std::vector<std::packaged_task<void()>> changes_;
  EngineStatistics statistics_;
  RequestId last_id_ = 0;
  TenantUsage waiting_;  // requests in the scheduler's queues and in `arrivals_`
  std::optional<std::string> device_failure_;
  bool busy_ = false;
  bool draining_ = false;
  bool stopping_ = false;
  std::thread thread_;
};

Engine::Engine(Executor& executor, const EngineOptions& options)
    : worker_(std::make_unique<Worker>(executor, options)) {}
// A sink may still call the engine while the worker winds down, so the pointer stays set until then.
Engine::~Engine() { worker_->stop(); }

int Engine::context() const { return worker_->scheduler().context(); }
int Engine::vocabulary() const { return worker_->scheduler().vocabulary(); }
int Engine::max_sequences() const { return worker_->scheduler().max_sequences(); }
int Engine::queue_limit() const { return worker_->queue_limit(); }
void Engine::validate(const Request& request) const { worker_->scheduler().validate(request); }
RequestId Engine::submit(Request request, EventSink sink, Queueing queueing) {
  return worker_->submit(std::move(request), std::move(sink), queueing);
}
void Engine::cancel(RequestId id) { worker_->cancel(id, std::nullopt); }
void Engine::cancel_choice(RequestId id, int choice) { worker_->cancel(id, choice); }
void Engine::change_weights(const std::function<void()>& change) { worker_->change_weights(change).get(); }
void Engine::drain() { worker_->drain(); }
EngineStatistics Engine::statistics() const { return worker_->statistics(); }
std::optional<std::string> Engine::device_failure() const { return worker_->device_failure(); }

}  // namespace lockstep
