#include "backend/cpu/runtime/thread_pool.h"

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

// Turns a thread's waiting into reading, so that memory stays busy between two loops.
class Prefetcher {
 public:
  explicit Prefetcher(int thread) : thread_(thread) {}

  // Goes on from where it was last interrupted.
  template <class Ready>
  void run_until(const ReadAhead* memory, const Ready& ready) {
    constexpr size_t kLine = 64;
    constexpr size_t kBurst = 8 * kLine;
    if (memory != memory_) memory_ = memory, span_ = 0, offset_ = 0;
    if (memory == nullptr) return;
    const auto& spans = (*memory)[thread_];
    while (span_ < spans.size() && !ready()) {
      const std::span<const uint8_t> span = spans[span_];
      for (const size_t end = std::min(offset_ + kBurst, span.size()); offset_ < end; offset_ += kLine) {
        __builtin_prefetch(span.data() + offset_, 0, 2);
      }
      if (offset_ >= span.size()) ++span_, offset_ = 0;
    }
  }

 private:
  int thread_;
  const ReadAhead* memory_ = nullptr;
  size_t span_ = 0;
  size_t offset_ = 0;
};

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
  read_ahead_.store(next_read_ahead_, std::memory_order_release);
  grain_.store(static_cast<int>(grain), std::memory_order_relaxed);
  unfinished_.store(static_cast<int>(loop.count), std::memory_order_relaxed);
  const int64_t grains = ceil_div(loop.count, grain);
  const auto boundary = [&](int thread) {
    return static_cast<int32_t>(std::min(first_item(grains, thread) * grain, loop.count));
  };
  for (int thread = 0; thread < threads_; ++thread) {
    shares_[thread].unclaimed.store({boundary(thread), boundary(thread + 1)}, std::memory_order_release);
  }
  wake_workers();
  take_items(0);
  const auto is_done = [this] { return unfinished_ == 0; };
  Prefetcher(0).run_until(next_read_ahead_, is_done);
  if (!spin_until(is_done)) {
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
  Prefetcher prefetcher(thread);
  for (unsigned seen = loops_; !stopping_; seen = loops_) {
    take_items(thread);
    const auto has_work = [&] { return loops_ != seen; };
    prefetcher.run_until(read_ahead_, has_work);
    if (spin_until(has_work)) continue;
    ++sleepers_;
    loops_.wait(seen);
    --sleepers_;
  }
}

}  // namespace lockstep::cpu
