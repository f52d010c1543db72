#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

namespace lockstep::cpu {

// Gives this thread IEEE arithmetic for a scope, whatever rounding or flushing the host program has asked for.
class DefaultArithmetic {
 public:
  DefaultArithmetic();
  DefaultArithmetic(const DefaultArithmetic&) = delete;
  DefaultArithmetic& operator=(const DefaultArithmetic&) = delete;
  ~DefaultArithmetic();

 private:
  unsigned saved_;
};

// For each thread, the memory that it will read first in a later loop. Only addresses are used, so it may be stale.
using ReadAhead = std::vector<std::vector<std::span<const uint8_t>>>;

// Shares loops between the calling thread and workers that spin briefly, then sleep. Each thread starts on an equal run
// of items, so that it reads memory in order and its cache keeps what it wrote, then helps with what others have left.
// A loop ends when its items are done, not when every worker has come by, so a worker without a core holds nobody up.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  int threads() const { return threads_; }

  // Calls body(item, thread) for each item in [0, count), and rethrows the first exception. A thread claims at least
  // `grain` consecutive items at a time, and a loop no longer than that stays on the caller, which is thread 0.
  template <class Body>
  void for_each(int64_t count, int64_t grain, const Body& body) {
    const auto call = [](const void* context, int64_t begin, int64_t end, int thread) {
      for (int64_t item = begin; item < end; ++item) (*static_cast<const Body*>(context))(item, thread);
    };
    run({call, &body, count}, grain);
  }

  // The first item of a thread's own run, in a loop with a grain of 1.
  int64_t first_item(int64_t count, int thread) const { return (count * thread + threads_ - 1) / threads_; }
  // Waiting threads fetch this into their caches, from the end of the next loop on. It must outlive the pool.
  void set_read_ahead(const ReadAhead* memory) { next_read_ahead_ = memory; }

 private:
  struct Loop {
    void (*call)(const void* context, int64_t begin, int64_t end, int thread);
    const void* context;
    int64_t count;
  };

  struct alignas(8) Range {
    int32_t begin = 0;
    int32_t end = 0;
  };
  struct alignas(128) Share {  // processors fetch cache lines in pairs
    std::atomic<Range> unclaimed;
  };

  void run(const Loop& loop, int64_t grain);
  void take_items(int thread);
  Range claim(int owner, int thread);
  void serve(int thread);
  void stop();
  void wake_workers();

  const int threads_;
  std::vector<Share> shares_;
  alignas(64) std::atomic<unsigned> loops_{0};  // started so far
  std::atomic<int> grain_{1};
  std::atomic<const ReadAhead*> read_ahead_{nullptr};
  Loop loop_{};  // stable while any item is unfinished
  alignas(64) std::atomic<int> unfinished_{0};
  alignas(64) std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
  alignas(64) const ReadAhead* next_read_ahead_ = nullptr;
  std::mutex failure_mutex_;
  std::exception_ptr failure_;
  std::vector<std::thread> workers_;
};

}  // namespace lockstep::cpu
