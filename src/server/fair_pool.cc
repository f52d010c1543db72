#include "server/fair_pool.h"

#include <algorithm>
#include <boost/asio/post.hpp>

namespace lockstep {

void FairPool::post(int tenant, std::function<void()> task) {
  const std::lock_guard lock(mutex_);
  tenants_[tenant].waiting.push_back(std::move(task));
  start_waiting_tasks();
}

// Called with the lock held.
void FairPool::start_waiting_tasks() {
  const auto rank = [](const auto& entry) { return std::pair(entry.second.waiting.empty(), entry.second.running); };
  while (!tenants_.empty()) {
    const auto next = std::ranges::min_element(tenants_, {}, rank);
    Tenant& tenant = next->second;
    if (tenant.waiting.empty() || (tenant.running > 0 && running_ >= regular_threads_)) return;
    ++tenant.running;
    ++running_;
    boost::asio::post(pool_, [this, next, task = std::move(tenant.waiting.front())]() mutable {
      std::exchange(task, nullptr)();
      const std::lock_guard lock(mutex_);
      --running_;
      if (--next->second.running == 0 && next->second.waiting.empty()) tenants_.erase(next);
      start_waiting_tasks();
    });
    tenant.waiting.pop_front();
  }
}

}  // namespace lockstep
