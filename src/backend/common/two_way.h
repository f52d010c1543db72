#pragma once

#include "backend/step.h"

namespace lockstep {

// Cuts a sequence's rows where two-way rows begin and end, which only a layer with a window heeds.
// Calls visit(first, end, is_two_way) for each run in order, counting from the sequence's first row.
template <class Visit>
void for_each_run(const Step& step, const StepSequence& sequence, int window, const Visit& visit) {
  int done = 0;
  for (const TwoWayRows& run : step.two_way) {
    const int first = run.first_row - sequence.first_row;
    if (window == 0 || first < 0 || first >= sequence.rows) continue;
    if (first > done) visit(done, first, false);
    done = first + run.rows;
    visit(first, done, true);
  }
  if (done < sequence.rows) visit(done, sequence.rows, false);
}

}  // namespace lockstep
