#include "model/pipeline/stage_thread.h"

#include <utility>

namespace lockstep {

StageThread::StageThread() : thread_([this](const std::stop_token& stop) { serve(stop); }) {}

void StageThread::post(std::function<void()> job) {
  {
    const std::lock_guard lock(mutex_);
    jobs_.push_back(std::move(job));
    ++unfinished_;
  }
  changed_.notify_all();
}

void StageThread::drain() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return unfinished_ == 0; });
}

void StageThread::serve(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (changed_.wait(lock, stop, [&] { return !jobs_.empty(); })) {
    std::function<void()> job = std::move(jobs_.front());
    jobs_.pop_front();
    lock.unlock();
    job();
    job = nullptr;
    lock.lock();
    if (--unfinished_ == 0) changed_.notify_all();
  }
}

}  // namespace lockstep
