#pragma once

#include <condition_variable>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "engine/mask_job.h"

namespace lockstep {

// Runs mask jobs on threads of their own. A job never waits for another request's: a thread that takes one and leaves
// others behind first wakes a further thread, or starts one. Quick jobs are gone before that chain grows long.
class MaskThreads final : public MaskRunner {
 public:
  // The choices of one request run on at most `threads_per_request` at once.
  explicit MaskThreads(int threads_per_request);
  MaskThreads(const MaskThreads&) = delete;
  MaskThreads& operator=(const MaskThreads&) = delete;
  ~MaskThreads() override;  // waits for the jobs that have begun, and drops the rest

  void post(MaskJobs jobs) override;
  MaskJobs take(double seconds) override;
  // Ends the wait of `take`, or its next one. Any thread may call it.
  void interrupt();

 private:
  // The jobs of one request.
  struct Lane {
    int active = 0;  // in the queue or on a thread
    std::deque<std::shared_ptr<MaskJob>> waiting;
  };

  void serve();
  void summon();
  void advance_lane(RequestId request);

  const int threads_per_request_;
  std::mutex mutex_;
  std::condition_variable work_;
  std::condition_variable news_;
  std::map<RequestId, Lane> lanes_;
  std::deque<std::shared_ptr<MaskJob>> queue_;
  MaskJobs done_;
  int idle_threads_ = 0;
  bool summoned_ = false;  // a thread is on its way to the queue
  bool interrupted_ = false;
  bool stopping_ = false;
  std::vector<std::jthread> threads_;  // last, so that they are joined first
};

}  // namespace lockstep
