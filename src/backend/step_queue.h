#pragma once

#include <functional>

#include "backend/operations.h"
#include "backend/step.h"

namespace lockstep {

// The work of a step: the operations that it calls. It must not keep its argument.
using StepProgram = std::function<void(Operations&)>;

// Runs steps in the order in which they are launched.
class StepQueue {
 public:
  virtual ~StepQueue() = default;

  // Starts a step, which may still be running on return. A malformed step is an Error, and is not collected.
  // Steps with one `program_id` and equal numbers of tokens and outputs must call the same operations on the same
  // resources and with the same scalar arguments, because a back end may replay a recording (a CUDA graph) and not
  // call `program`. Id 0 is never recorded, and is the only id for a step with no tokens.
  virtual void launch(const Step& step, int program_id, const StepProgram& program) = 0;
  // Waits for the oldest step not yet collected. Every step is collected, and at most two are outstanding.
  virtual StepResult collect() = 0;
};

}  // namespace lockstep
