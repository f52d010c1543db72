#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

namespace lockstep {

// Starts each tenant's tasks in the order posted, and first those of the tenant that runs the fewest. Destruction
// waits for them all.
class WorkerPool {
 public:
  // The spare threads are for tenants that run nothing, since a task cannot be interrupted for them.
  explicit WorkerPool(int threads, int spare_threads = 0);
  ~WorkerPool();

  void post(std::function<void()> task, int tenant = 0);

 private:
  struct Lane {
    std::deque<std::function<void()>> tasks;
    int running = 0;
    uint64_t last_start = 0;
  };
  using Lanes = std::map<int, Lane>;

  Lanes::iterator next_lane();
  void work();

  const int regular_threads_;
  std::mutex mutex_;
  std::condition_variable changed_;
  Lanes lanes_;  // by tenant, while it has tasks waiting or running
  int running_ = 0;
  uint64_t starts_ = 0;
  bool closing_ = false;
  std::vector<std::jthread> threads_;
};

}  // namespace lockstep
