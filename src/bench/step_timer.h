#pragma once

#include <vector>

#include "model/executor.h"

namespace lockstep {

struct StepSize {
  int sequences = 1;
  int tokens = 1;  // of each sequence
};

// The seconds of each of `steps` consecutive steps, in which every token is an output. They go straight to the
// executor, because a scheduler gives a sequence at most kMaxTentative drafts. The contexts pass `depth` halfway, and
// overwrite the cache. A size that does not fit is an Error.
std::vector<double> time_steps(Executor& executor, StepSize size, int depth, int steps);

// The most context that time_steps needs.
int context_of_steps(StepSize size, int depth, int steps);

}  // namespace lockstep
