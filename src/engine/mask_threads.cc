#include "engine/mask_threads.h"

#include <algorithm>
#include <chrono>
#include <system_error>
#include <utility>

namespace lockstep {
namespace {

// Only with this many slow calls at once does a job wait for another request's.
constexpr size_t kMostThreads = 256;
constexpr double kLongestWait = 3600;

}  // namespace

MaskThreads::MaskThreads(int threads_per_request) : threads_per_request_(std::max(1, threads_per_request)) {
  idle_threads_ = 1;
  threads_.emplace_back([this] { serve(); });
}

MaskThreads::~MaskThreads() {
  const std::lock_guard lock(mutex_);
  stopping_ = true;
  work_.notify_all();
}

void MaskThreads::post(MaskJobs jobs) {
  const std::lock_guard lock(mutex_);
  for (std::shared_ptr<MaskJob>& job : jobs) {
    Lane& lane = lanes_[job->request()];
    const bool has_turn = lane.active < threads_per_request_;
    lane.active += has_turn ? 1 : 0;
    (has_turn ? queue_ : lane.waiting).push_back(std::move(job));
  }
  summon();
}

MaskJobs MaskThreads::take(double seconds) {
  std::unique_lock lock(mutex_);
  if (seconds > 0) {
    news_.wait_for(lock, std::chrono::duration<double>(std::min(seconds, kLongestWait)),
                   [&] { return !done_.empty() || interrupted_; });
    interrupted_ = false;
  }
  return std::exchange(done_, {});
}

void MaskThreads::interrupt() {
  const std::lock_guard lock(mutex_);
  interrupted_ = true;
  news_.notify_one();
}

void MaskThreads::summon() {
  if (queue_.empty() || summoned_) return;
  if (idle_threads_ > 0) {
    summoned_ = true;
    work_.notify_one();
  } else if (threads_.size() < kMostThreads) {
    try {
      threads_.emplace_back([this] { serve(); });
    } catch (const std::system_error&) {
      return;  // The busy threads will come back for the queue.
    }
    summoned_ = true;
    ++idle_threads_;
  }
}

void MaskThreads::advance_lane(RequestId request) {
  const auto found = lanes_.find(request);
  Lane& lane = found->second;
  if (!lane.waiting.empty()) {
    queue_.push_back(std::move(lane.waiting.front()));
    lane.waiting.pop_front();
  } else if (--lane.active == 0) {
    lanes_.erase(found);
  }
}

void MaskThreads::serve() {
  std::unique_lock lock(mutex_);
  for (; !stopping_; ++idle_threads_) {
    work_.wait(lock, [&] { return summoned_ || stopping_; });
    summoned_ = false;
    --idle_threads_;
    while (!queue_.empty() && !stopping_) {
      std::shared_ptr<MaskJob> job = std::move(queue_.front());
      queue_.pop_front();
      summon();
      lock.unlock();
      job->run();
      lock.lock();
      advance_lane(job->request());
      done_.push_back(std::move(job));
      news_.notify_one();
    }
  }
}

}  // namespace lockstep
