#pragma once

#include <memory>

#include "generate/generation.h"

namespace lockstep {

// Runs requests for a front that has no event loop of its own. Their listeners are called on one background thread.
class Generator {
 public:
  explicit Generator(const ServedModel& model);
  // Cancels the unfinished requests and waits for them.
  ~Generator();

  Canceller start(PreparedRequest request, std::shared_ptr<Listener> listener);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace lockstep
