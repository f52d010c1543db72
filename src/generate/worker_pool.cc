#include "generate/worker_pool.h"

#include <utility>

namespace lockstep {

WorkerPool::WorkerPool(int threads, int spare_threads) : regular_threads_(threads) {
  for (int i = 0; i < threads + spare_threads; ++i) threads_.emplace_back([this] { work(); });
}

WorkerPool::~WorkerPool() {
  const std::lock_guard lock(mutex_);
  closing_ = true;
  changed_.notify_all();
}

void WorkerPool::post(std::function<void()> task, int tenant) {
  const std::lock_guard lock(mutex_);
  lanes_[tenant].tasks.push_back(std::move(task));
  changed_.notify_one();
}

WorkerPool::Lanes::iterator WorkerPool::next_lane() {
  const auto rank = [](Lanes::iterator lane) { return std::pair(lane->second.running, lane->second.last_start); };
  auto next = lanes_.end();
  for (auto lane = lanes_.begin(); lane != lanes_.end(); ++lane) {
    if (lane->second.tasks.empty() || (lane->second.running > 0 && running_ >= regular_threads_)) continue;
    if (next == lanes_.end() || rank(lane) < rank(next)) next = lane;
  }
  return next;
}

void WorkerPool::work() {
  std::unique_lock lock(mutex_);
  while (true) {
    auto next = lanes_.end();
    changed_.wait(lock, [&] {
      next = next_lane();
      return next != lanes_.end() || closing_;
    });
    if (next == lanes_.end()) return;  // A task that cannot start yet is left to the thread that holds it up.
    Lane& lane = next->second;
    std::function<void()> task = std::move(lane.tasks.front());
    lane.tasks.pop_front();
    lane.last_start = ++starts_;
    ++lane.running;
    ++running_;
    lock.unlock();
    std::exchange(task, nullptr)();
    lock.lock();
    --running_;
    if (--lane.running == 0 && lane.tasks.empty()) lanes_.erase(next);
  }
}

}  // namespace lockstep
