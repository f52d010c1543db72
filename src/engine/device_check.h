#pragma once

#include "model/executor.h"

namespace lockstep {

// Runs one token of no request's, and throws what the executor throws. It overwrites page 0 and slot 0.
void run_one_token(Executor& executor);

// Tells a lost device from a failed step: whether the executor can still run and copy one token of no request's.
// No step may be outstanding. It overwrites pages and slots, so the cache must be empty.
bool device_works(Executor& executor);

}  // namespace lockstep
