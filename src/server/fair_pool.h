#pragma once

#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <utility>

// After <utility>, which Boost 1.74 uses without including.
#include <boost/asio/thread_pool.hpp>

namespace lockstep {

// Decides whose task a thread pool gets next: that of the tenant with the fewest in it. Each tenant's tasks start in
// the order posted. Destruction waits for them all.
class FairPool {
 public:
  // A task cannot be interrupted, so the spare threads are kept for tenants that have none running.
  FairPool(int threads, int spare_threads) : regular_threads_(threads), pool_(threads + spare_threads) {}
  ~FairPool() { pool_.join(); }

  void post(int tenant, std::function<void()> task);

 private:
  struct Tenant {
    std::deque<std::function<void()>> waiting;
    int running = 0;
  };

  void start_waiting_tasks();

  const int regular_threads_;
  std::mutex mutex_;
  std::map<int, Tenant> tenants_;  // those with tasks waiting or running
  int running_ = 0;
  boost::asio::thread_pool pool_;
};

}  // namespace lockstep
