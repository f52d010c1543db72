#pragma once

#include <cstdint>
#include <span>

#include "backend/resources.h"

namespace lockstep {

// A back end that can give memory back for a while also implements this. Addresses stay, and so do recorded steps.
// No step may be outstanding, and none may be launched while a resource sleeps. A failure changes nothing.
class Sleeper {
 public:
  using Resources = std::span<Resource* const>;

  virtual ~Sleeper() = default;

  // The values of `parked` move to the host, if they are not there, and those of `dropped` are lost. Small resources
  // stay as they are. Returns the bytes that were given back.
  virtual int64_t sleep(Resources parked, Resources dropped) = 0;
  // Dropped rows and caches are then as new, and dropped weights must be refilled. What is awake is left alone.
  virtual void wake(Resources resources) = 0;
};

}  // namespace lockstep
