#include "backend/cpu/thread_pool.h"

#include <xmmintrin.h>

#include <algorithm>
#include <chrono>
#include <utility>

#include "base/integers.h"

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

ThreadPool::ThreadPool(int threads) : threads_(threads), shares_(threads) {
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
  ++loops_;
  if (sleepers_ > 0) loops_.notify_all();
}

void ThreadPool::run(const Loop& loop, int64_t grain) {
  if (threads_ == 1 || loop.count <= grain) return loop.call(loop.context, 0, loop.count, 0);
  loop_ = loop;
  grain_.store(static_cast<int>(grain), std::memory_order_relaxed);
  unfinished_.store(static_cast<int>(loop.count), std::memory_order_relaxed);
  const int64_t grains = ceil_div(loop.count, grain);
  const auto boundary = [&](int thread) {
    return static_cast<int32_t>(std::min(ceil_div<int64_t>(grains * thread, threads_) * grain, loop.count));
  };
  for (int thread = 0; thread < threads_; ++thread) {
    shares_[thread].unclaimed.store({boundary(thread), boundary(thread + 1)}, std::memory_order_release);
  }
  wake_workers();
  take_items(0);
  if (!spin_until([this] { return unfinished_ == 0; })) {
    // A worker may have lost its core with items in hand; sleeping offers it ours.
    for (int left = unfinished_; left != 0; left = unfinished_) unfinished_.wait(left);
  }
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

// An owner takes from the front of its share, and a helper a third from the back.
ThreadPool::Range ThreadPool::claim(int owner, int thread) {
  std::atomic<Range>& unclaimed = shares_[owner].unclaimed;
  for (Range left = unclaimed; left.begin < left.end;) {
    const int size = left.end - left.begin;
    const int grain = std::min(size, grain_.load(std::memory_order_relaxed));
    const int cut = owner == thread ? left.begin + grain : left.end - std::max(grain, size / 3);
    const Range front{left.begin, cut};
    const Range back{cut, left.end};
    if (unclaimed.compare_exchange_weak(left, owner == thread ? back : front)) return owner == thread ? front : back;
  }
  return {};
}

void ThreadPool::take_items(int thread) {
  for (int distance = 0; distance < threads_; ++distance) {
    const int owner = (thread + distance) % threads_;
    int done = 0;
    for (Range items = claim(owner, thread); items.begin < items.end; items = claim(owner, thread)) {
      try {
        loop_.call(loop_.context, items.begin, items.end, thread);
      } catch (...) {
        const std::lock_guard lock(failure_mutex_);
        if (!failure_) failure_ = std::current_exception();
      }
      done += items.end - items.begin;
    }
    if (done > 0 && unfinished_.fetch_sub(done) == done && thread != 0) unfinished_.notify_one();
  }
}

void ThreadPool::serve(int thread) {
  const DefaultArithmetic arithmetic;
  for (unsigned seen = loops_; !stopping_; seen = loops_) {
    take_items(thread);
    if (spin_until([&] { return loops_ != seen; })) continue;
    ++sleepers_;
    loops_.wait(seen);
    --sleepers_;
  }
}

}  // namespace lockstep::cpu
