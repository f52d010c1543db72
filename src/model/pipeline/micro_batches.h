// Cuts a step into smaller ones, which follow one another through the stages, and joins their results again.
#pragma once

#include <span>
#include <vector>

#include "backend/step.h"

namespace lockstep {

// A step of its own, made of consecutive rows of another. Its drawn tokens still name outputs of the whole step before.
struct MicroBatch {
  Step step;
  int first_row = 0;
  std::vector<int> outputs;  // for each of its own, the whole step's number for it
  std::vector<int> hidden_rows;
};

// How many micro-batches pay. Each reads all weights again, so it needs `least_rows` to hide that. A step that
// `overlaps` another leaves no stage waiting at its end, and then far fewer sequences are worth one.
int count_micro_batches(const Step& step, int stages, int least_rows, bool overlaps);

// At most `count`, of about equal rows. A sequence is cut only into pieces of a quarter of `least_rows` or more.
std::vector<MicroBatch> cut_step(const Step& step, int count, int least_rows);

// Samples, logits and hidden states, in the order of the whole step. `results` has one for each micro-batch.
StepResult join_outputs(std::span<const MicroBatch> batches, std::span<const StepResult* const> results);

}  // namespace lockstep
