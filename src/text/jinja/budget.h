#pragma once

#include <cstddef>
#include <cstdint>

#include "base/error.h"

namespace lockstep::jinja {

// A template ran into a limit. Unlike its other failures, this one is not worth trying again in another way.
class LimitError : public UsageError {
 public:
  using UsageError::UsageError;
};

// Work is counted in steps and not in seconds, so whether a render is refused never depends on the machine's load.
struct Limits {
  int64_t steps = 100'000'000;
  int64_t bytes = int64_t{512} << 20U;  // Held at one time.
};

// Applies `limits` to this thread while it lives.
class Budget {
 public:
  explicit Budget(const Limits& limits);
  Budget(const Budget&) = delete;
  Budget& operator=(const Budget&) = delete;
  ~Budget();
};

void spend(size_t steps);
// For one pass over text by memcpy or the like.
inline void spend_on_bytes(size_t count) { spend(1 + count / 128); }
// Throws unless `bytes` more would fit. Call it while building a large result.
void check_room(size_t bytes);

// Memory that counts against the budget until this is destroyed.
class Charge {
 public:
  Charge() = default;
  Charge(const Charge&) = delete;
  Charge& operator=(const Charge&) = delete;
  ~Charge();

  void add(size_t bytes);

 private:
  int64_t bytes_ = 0;
};

// Counts one level of recursion, so that no template or value can overflow the stack.
class Nesting {
 public:
  Nesting();
  Nesting(const Nesting&) = delete;
  Nesting& operator=(const Nesting&) = delete;
  ~Nesting();
};

}  // namespace lockstep::jinja
