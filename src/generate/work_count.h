#pragma once

#include <chrono>
#include <condition_variable>
#include <mutex>

namespace lockstep {

// Counts the requests that still hold a ticket, so that their owner can outlive them.
class WorkCount {
 public:
  class Ticket {
   public:
    explicit Ticket(WorkCount& count) : count_(count) { count_.add(1); }
    Ticket(const Ticket&) = delete;
    Ticket& operator=(const Ticket&) = delete;
    ~Ticket() { count_.add(-1); }

   private:
    WorkCount& count_;
  };

  int current() const {
    const std::lock_guard lock(mutex_);
    return tickets_;
  }

  void wait() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return tickets_ == 0; });
  }

  // False if tickets remain.
  bool wait_for(std::chrono::milliseconds limit) {
    std::unique_lock lock(mutex_);
    return changed_.wait_for(lock, limit, [this] { return tickets_ == 0; });
  }

 private:
  void add(int change) {
    const std::lock_guard lock(mutex_);
    tickets_ += change;
    if (tickets_ == 0) changed_.notify_all();
  }

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  int tickets_ = 0;
};

}  // namespace lockstep
