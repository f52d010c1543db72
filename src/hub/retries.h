#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <stop_token>
#include <string>

#include "base/error.h"

namespace lockstep {

// The network failed or the server is busy, so another attempt may work.
class TransientError : public Error {
 public:
  explicit TransientError(const std::string& message, std::optional<int> seconds = std::nullopt)
      : Error(message), seconds_to_wait(seconds) {}

  std::optional<int> seconds_to_wait;  // if the server said how long
};

// Calls `attempt` until it ends without a TransientError, `retries` repeats in a row have left `progress` where it
// was, or `stop` is requested. The pauses are huggingface_hub's: 1, 2, 4 and then 8 s, unless the server names one.
void with_retries(int retries, const std::function<void()>& attempt, const std::function<uint64_t()>& progress,
                  const std::stop_token& stop = {});

}  // namespace lockstep
