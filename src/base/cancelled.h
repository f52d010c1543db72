#pragma once

#include <stop_token>

#include "base/error.h"

namespace lockstep {

// The request was ended by its caller, or because the engine is being destroyed.
class Cancelled : public Error {
 public:
  Cancelled() : Error("the request was cancelled") {}
};

inline void throw_if_stopped(const std::stop_token& stop) {
  if (stop.stop_requested()) throw Cancelled();
}

}  // namespace lockstep
