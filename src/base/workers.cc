#include "base/workers.h"

namespace lockstep {

Workers::Workers(int threads) {
  while (std::ssize(threads_) < threads) threads_.emplace_back([this](const std::stop_token& stop) { work(stop); });
}

void Workers::push(std::function<void()> task) {
  const std::lock_guard lock(mutex_);
  tasks_.push_back(std::move(task));
  posted_.notify_one();
}

void Workers::work(const std::stop_token& stop) {
  while (true) {
    std::unique_lock lock(mutex_);
    if (!posted_.wait(lock, stop, [this] { return !tasks_.empty(); })) return;
    const std::function<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    task();
  }
}

}  // namespace lockstep
