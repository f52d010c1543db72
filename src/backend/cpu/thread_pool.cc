#include "backend/cpu/thread_pool.h"

#include <xmmintrin.h>

#include <algorithm>
#include <chrono>
#include <utility>

namespace lockstep::cpu {
namespace {

using std::chrono::microseconds;

// Long enough to bridge the serial work between two loops of a step, short enough to cost a busy machine little.
constexpr microseconds kSpinTime{100};

template <class Ready>
bool spin_until(const Ready& ready) {
  if (ready()) return true;
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int i = 0; i < 64; ++i) {
      _mm_pause();
      if (ready()) return true;
    }
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

}  // namespace

DefaultArithmetic::DefaultArithmetic() : saved_(_mm_getcsr()) { _mm_setcsr(_MM_MASK_MASK); }
DefaultArithmetic::~DefaultArithmetic() { _mm_setcsr(saved_); }

ThreadPool::ThreadPool(int threads) : threads_(threads) {
  try {
    for (int thread = 1; thread < threads; ++thread) workers_.emplace_back([this, thread] { serve(thread); });
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping_ = true;
  wake_workers();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::wake_workers() {
  ++alarm_;
  alarm_.notify_all();
}

void ThreadPool::run(const Loop& loop, int64_t grain) {
  if (threads_ == 1 || loop.count <= grain) return loop.call(loop.context, 0, loop.count, 0);
  loop_ = loop;
  grain_.store(grain, std::memory_order_relaxed);
  unfinished_.store(static_cast<int>(loop.count), std::memory_order_relaxed);
  unclaimed_ = loop.count;
  if (sleepers_ > 0) wake_workers();
  take_items(0);
  if (!spin_until([this] { return unfinished_ == 0; })) {
    // A worker may have lost its core with items in hand; sleeping offers it ours.
    for (int left = unfinished_; left != 0; left = unfinished_) unfinished_.wait(left);
  }
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

// Claims shrink as the loop runs out: long runs keep memory streaming, short ones let threads finish together.
void ThreadPool::take_items(int thread) {
  for (int64_t left = unclaimed_; left > 0;) {
    const int64_t share = std::max(left / (int64_t{2} * threads_), grain_.load(std::memory_order_relaxed));
    const int64_t taken = std::min(left, share);
    if (!unclaimed_.compare_exchange_weak(left, left - taken)) continue;
    try {
      loop_.call(loop_.context, loop_.count - left, loop_.count - left + taken, thread);
    } catch (...) {
      const std::lock_guard lock(failure_mutex_);
      if (!failure_) failure_ = std::current_exception();
    }
    if (unfinished_.fetch_sub(static_cast<int>(taken)) == taken && thread != 0) unfinished_.notify_one();
    left = unclaimed_;
  }
}

void ThreadPool::serve(int thread) {
  const DefaultArithmetic arithmetic;
  const auto is_needed = [this] { return unclaimed_ > 0 || stopping_; };
  while (!stopping_) {
    take_items(thread);
    if (spin_until(is_needed)) continue;
    ++sleepers_;
    const int alarm = alarm_;
    if (!is_needed()) alarm_.wait(alarm);
    --sleepers_;
  }
}

}  // namespace lockstep::cpu
