#pragma once

#include <cstdint>
#include <vector>

namespace lockstep {

// For timelines. A back end whose work runs apart from the host's also implements this.
class DeviceClock {
 public:
  virtual ~DeviceClock() = default;

  // Notes the time at which the device will have done all the steps and copies started so far.
  virtual void mark_time() = 0;
  // Waits for the marks and forgets them. Returns the seconds from the first to each.
  virtual std::vector<double> take_marks() = 0;
  // How many steps so far were recorded for replay.
  virtual int64_t recorded_steps() const = 0;
};

}  // namespace lockstep
