#pragma once

#include <cstdint>

#include "batch/batch_input.h"
#include "batch/batch_output.h"

namespace lockstep {

struct ServedModel;

struct BatchSettings {
  int64_t date = 0;  // Unix time, for responses and for templates that print the date
  bool overwrite = false;
};

struct BatchSummary {
  int64_t resumed = 0;  // records that an earlier run wrote
  int64_t answered = 0;
  int64_t refused = 0;  // bad lines
  int64_t failed = 0;   // good lines that a later run will try again
};

// Answers the lines for which `output` holds no good record, many at once, and writes their records in the input's
// order.
BatchSummary run_batch(const ServedModel& model, const BatchInput& input, BatchOutput& output,
                       const BatchSettings& settings);

}  // namespace lockstep
