#include "bench/step_timer.h"

#include <algorithm>
#include <numeric>

#include "base/error.h"
#include "engine/clock.h"
#include "engine/random_tokens.h"

namespace lockstep {
namespace {

// Enough for a GPU to record its graphs, and for its clock to recover from the prefill.
constexpr int kWarmUpSteps = 32;

int first_position(StepSize size, int depth, int steps) {
  return std::max(depth - size.tokens * (kWarmUpSteps + steps / 2), 0);
}

// Sequence i has slot i, and the i-th run of `pages` pages.
void add_rows(Step& step, int sequence, int pages, int position, const std::vector<TokenId>& tokens) {
  step.sequences.push_back({.first_row = static_cast<int>(step.tokens.size()),
                            .rows = static_cast<int>(tokens.size()),
                            .position = position,
                            .first_page = static_cast<int>(step.pages.size()),
                            .state_slot = sequence});
  step.tokens.insert(step.tokens.end(), tokens.begin(), tokens.end());
  step.pages.resize(step.pages.size() + pages);
  std::iota(step.pages.end() - pages, step.pages.end(), sequence * pages);
}

}  // namespace

int context_of_steps(StepSize size, int depth, int steps) {
  return first_position(size, depth, steps) + size.tokens * (kWarmUpSteps + steps);
}

std::vector<double> time_steps(Executor& executor, StepSize size, int depth, int steps) {
  const ExecutorFacts& facts = executor.facts();
  const int context = context_of_steps(size, depth, steps);
  const int pages = facts.has_pages ? ceil_div(context, kPageTokens) : 0;
  if (context > facts.context || size.sequences > facts.max_sequences ||
      size.sequences * size.tokens > facts.max_step_rows || int64_t{size.sequences} * pages > facts.capacity.pages) {
    fail("steps of {} x {} tokens at a context of {} do not fit", size.sequences, size.tokens, context);
  }
  RandomTokens random(depth, facts.vocabulary);
  const int first = first_position(size, depth, steps);
  for (int sequence = 0; sequence < size.sequences; ++sequence) {
    for (int position = 0; position < first; position += facts.max_step_rows) {
      Step prefill;
      add_rows(prefill, sequence, pages, position, random.draw(std::min(facts.max_step_rows, first - position)));
      executor.launch(Program::kTrunk, prefill);
      executor.collect();
    }
  }

  std::vector<double> ends;
  for (int index = 0; index < kWarmUpSteps + steps; ++index) {
    Step step;
    for (int sequence = 0; sequence < size.sequences; ++sequence) {
      add_rows(step, sequence, pages, first + index * size.tokens, random.draw(size.tokens));
    }
    for (int row = 0; row < size.sequences * size.tokens; ++row) step.outputs.push_back({.row = row});
    // As in the scheduler, a step is launched before the one in front is collected.
    executor.launch(Program::kTrunk, step);
    if (index > 0) executor.collect();
    ends.push_back(steady_seconds());
  }
  executor.collect();
  std::adjacent_difference(ends.begin(), ends.end(), ends.begin());
  return {ends.begin() + kWarmUpSteps, ends.end()};
}

}  // namespace lockstep
