#pragma once

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <optional>
#include <stop_token>

#include "generate/generation.h"

namespace lockstep {

// A front's requests in progress, so that it can end them and outlive them. Any thread may call it.
class ActiveRequests {
 public:
  // A request is active for as long as its entry lives.
  class Entry {
   public:
    explicit Entry(ActiveRequests& all) : all_(all) { all_.add(1); }
    ~Entry() {
      on_close_.reset();
      all_.add(-1);
    }

    void cancel_on_close(const Canceller& cancel) { on_close_.emplace(all_.closing_.get_token(), cancel); }

   private:
    ActiveRequests& all_;
    std::optional<std::stop_callback<Canceller>> on_close_;
  };

  // False if some are still active after `limit`.
  bool wait_for(std::chrono::milliseconds limit) {
    std::unique_lock lock(mutex_);
    return emptied_.wait_for(lock, limit, [this] { return count_ == 0; });
  }

  // Cancels every request, and any that begins later, and waits until none is active.
  void close() {
    closing_.request_stop();
    std::unique_lock lock(mutex_);
    emptied_.wait(lock, [this] { return count_ == 0; });
  }

 private:
  void add(int change) {
    const std::lock_guard lock(mutex_);
    count_ += change;
    if (count_ == 0) emptied_.notify_all();
  }

  std::stop_source closing_;
  std::mutex mutex_;
  std::condition_variable emptied_;
  int count_ = 0;
};

}  // namespace lockstep
