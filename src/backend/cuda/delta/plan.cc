#include "backend/cuda/delta/plan.h"

#include <algorithm>

#include "base/error.h"

namespace lockstep::cuda {

DeltaWork plan_delta(const Step& step) {
  const int max_records = max_delta_records(static_cast<int>(step.tokens.size()));
  DeltaWork work;
  for (const StepSequence& sequence : step.sequences) {
    const int end = sequence.position + sequence.rows;
    DeltaRun run{.first_row = sequence.first_row,
                 .position = sequence.position,
                 .end = end,
                 .slot = sequence.state_slot,
                 .old_boundary = std::max(sequence.position - sequence.kept, 0) / kDeltaChunk * kDeltaChunk,
                 .new_boundary = (end - sequence.tentative) / kDeltaChunk * kDeltaChunk};
    const int chunks = ceil_div(end - run.old_boundary, kDeltaChunk);
    if (sequence.rows > 2 * kDeltaChunk && std::ssize(work.records) + chunks <= max_records) {
      run.first_record = static_cast<int>(work.records.size());
      for (int position = run.old_boundary; position < end; position += kDeltaChunk) {
        work.records.push_back({static_cast<int>(work.runs.size()), position});
      }
    }
    work.runs.push_back(run);
  }
  return work;
}

void check_shape(const DeltaShape& shape) {
  if (shape.head_size != kDeltaHeadSize) {
    fail("the CUDA back end runs delta heads of {} values, not {}; use --device cpu", kDeltaHeadSize, shape.head_size);
  }
}

}  // namespace lockstep::cuda
