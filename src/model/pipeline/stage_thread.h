#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

namespace lockstep {

// Runs jobs in the order in which they are posted. A job must not throw.
class StageThread {
 public:
  StageThread();

  void post(std::function<void()> job);
  // Returns once every job has ended, after which the caller may use whatever they did.
  void drain();

 private:
  void serve(const std::stop_token& stop);

  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::deque<std::function<void()>> jobs_;
  int unfinished_ = 0;
  std::jthread thread_;
};

}  // namespace lockstep
