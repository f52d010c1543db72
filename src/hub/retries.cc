#include "hub/retries.h"

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <mutex>

#include "base/log.h"
#include "base/units.h"

namespace lockstep {
namespace {

constexpr int kLongestPauseSeconds = 3600;  // the hub's rate limits last five minutes

int pause_seconds(const TransientError& error, int failures) {
  if (!error.seconds_to_wait) return failures == 0 ? 0 : 1 << std::min(failures - 1, 3);
  if (*error.seconds_to_wait > kLongestPauseSeconds) {
    fail("{}; it asks for a pause of {}", error.what(), format_duration(*error.seconds_to_wait));
  }
  return *error.seconds_to_wait + 1;  // the server rounds down
}

void sleep_unless_stopped(int seconds, const std::stop_token& stop) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any().wait_for(lock, stop, std::chrono::seconds(seconds), [] { return false; });
}

}  // namespace

void with_retries(int retries, const std::function<void()>& attempt, const std::function<uint64_t()>& progress,
                  const std::stop_token& stop) {
  uint64_t furthest = progress();
  for (int failures = 1;; ++failures) {
    try {
      return attempt();
    } catch (const TransientError& error) {
      if (progress() > furthest) {
        furthest = progress();
        failures = 0;
      }
      if (failures > retries || stop.stop_requested()) throw;
      const int seconds = pause_seconds(error, failures);
      log_warning("{}; trying again{}", error.what(), seconds == 0 ? "" : " in " + format_duration(seconds));
      sleep_unless_stopped(seconds, stop);
    }
  }
}

}  // namespace lockstep
