#include "base/parallel.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <thread>
#include <vector>

#include "base/host_limits.h"

namespace lockstep {

int available_cores() {
  cpu_set_t allowed;
  const bool has_mask = sched_getaffinity(0, sizeof allowed, &allowed) == 0;
  const int64_t cores = has_mask ? CPU_COUNT(&allowed) : static_cast<int>(std::thread::hardware_concurrency());
  // Read once, since it takes several files and loading asks for every piece of every matrix.
  static const std::optional<int64_t> quota = cgroup_cores();
  return static_cast<int>(std::max<int64_t>(std::min(cores, quota.value_or(cores)), 1));
}

void parallel_for(int64_t count, const std::function<void(int64_t)>& body, int threads) {
  std::atomic<int64_t> next = 0;
  std::atomic<bool> failed = false;
  std::exception_ptr failure;
  const auto work = [&] {
    try {
      for (int64_t index = next++; index < count && !failed; index = next++) body(index);
    } catch (...) {
      if (!failed.exchange(true)) failure = std::current_exception();
    }
  };
  static const int cores = available_cores();
  const int64_t workers = std::min<int64_t>(threads > 0 ? threads : cores, count);
  std::vector<std::jthread> helpers;
  for (int64_t i = 1; i < workers; ++i) helpers.emplace_back(work);
  work();
  helpers.clear();
  if (failure) std::rethrow_exception(failure);
}

}  // namespace lockstep
