#include "engine/engine.h"

#include <condition_variable>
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
        vocabulary_(executor.facts().vocabulary),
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

  int context() const { return scheduler_.context(); }
  int vocabulary() const { return vocabulary_; }
  int max_sequences() const { return scheduler_.max_sequences(); }

  RequestId submit(Request request, EventSink sink) {
    validate(request, vocabulary_, context());
    const std::lock_guard lock(mutex_);
    if (draining_) fail<EngineBusy>("the engine is shutting down");
    // Requests that a free place is about to take are not queueing.
    const int free_places = max_sequences() - statistics_.running_sequences;
    if (queue_limit_ > 0 && statistics_.waiting_requests + unseen_ - free_places >= queue_limit_) {
      fail<EngineBusy>("the queue is full: {} requests are waiting", queue_limit_);
    }
    arrivals_.push_back({++last_id_, std::move(request), std::move(sink)});
    ++unseen_;
    busy_ = true;
    wake_.notify_one();
    return last_id_;
  }

  void cancel(RequestId id, std::optional<int> choice) {
    const std::lock_guard lock(mutex_);
    if (busy_) cancellations_.emplace_back(id, choice);
  }

  void drain() {
    std::unique_lock lock(mutex_);
    draining_ = true;
    quiet_.wait(lock, [&] { return !busy_; });
  }

  EngineStatistics statistics() const {
    const std::lock_guard lock(mutex_);
    EngineStatistics statistics = statistics_;
    statistics.waiting_requests += unseen_;
    return statistics;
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
      if (scheduler_.idle() && arrivals_.empty()) {
        busy_ = false;
        quiet_.notify_all();
        wake_.wait(lock, [&] { return busy_ || stopping_; });
      }
      stopping = stopping_;
      auto arrivals = std::exchange(arrivals_, {});
      const auto cancellations = std::exchange(cancellations_, {});
      lock.unlock();

      for (Arrival& arrival : arrivals) scheduler_.add(arrival.id, std::move(arrival.request), std::move(arrival.sink));
      for (const auto& [id, choice] : cancellations) scheduler_.cancel(id, choice);
      if (stopping) scheduler_.cancel_all();
      if (!arrivals.empty() || !cancellations.empty()) publish(length(arrivals));
      scheduler_.advance();
      publish(0);
    }
  }

  // Statistics come first, so that whoever sees a request end also sees its memory released.
  void publish(int arrivals_seen) {
    {
      const std::lock_guard lock(mutex_);
      statistics_ = scheduler_.statistics();
      unseen_ -= arrivals_seen;
    }
    scheduler_.deliver_events();
  }

  Scheduler scheduler_;
  const int vocabulary_;
  const int queue_limit_;

  mutable std::mutex mutex_;
  std::condition_variable wake_;
  std::condition_variable quiet_;
  std::vector<Arrival> arrivals_;
  std::vector<std::pair<RequestId, std::optional<int>>> cancellations_;
  EngineStatistics statistics_;
  RequestId last_id_ = 0;
  int unseen_ = 0;  // requests that `statistics_` does not count yet
  bool busy_ = false;
  bool draining_ = false;
  bool stopping_ = false;
  std::thread thread_;
};

Engine::Engine(Executor& executor, const EngineOptions& options)
    : worker_(std::make_unique<Worker>(executor, options)) {}
// A sink may still call the engine while the worker winds down, so the pointer stays set until then.
Engine::~Engine() { worker_->stop(); }

int Engine::context() const { return worker_->context(); }
int Engine::vocabulary() const { return worker_->vocabulary(); }
int Engine::max_sequences() const { return worker_->max_sequences(); }
RequestId Engine::submit(Request request, EventSink sink) {
  return worker_->submit(std::move(request), std::move(sink));
}
void Engine::cancel(RequestId id) { worker_->cancel(id, std::nullopt); }
void Engine::cancel_choice(RequestId id, int choice) { worker_->cancel(id, choice); }
void Engine::drain() { worker_->drain(); }
EngineStatistics Engine::statistics() const { return worker_->statistics(); }

}  // namespace lockstep
