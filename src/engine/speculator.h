#pragma once

#include <vector>

#include "engine/clock.h"
#include "engine/draft_costs.h"
#include "engine/drafter.h"
#include "engine/engine_options.h"
#include "engine/step_builder.h"

namespace lockstep {

// Asking for an MTP head that the model lacks is an Error.
Drafters make_drafters(Speculation speculation, Executor& executor);

// Decides for each sequence whether to draft, with which drafter and how far.
class Speculator {
 public:
  // A `fixed_length` of 0 adapts to acceptance and load.
  Speculator(Drafters drafters, int fixed_length, SecondsClock clock);

  // Whether the step in flight should be collected before the next is launched, so that drafts can follow it.
  bool wants_results(const std::vector<SequencePtr>& running);
  // Gives drafts, `spare_rows` at most in all, to the sequences of the step just collected. None may be in flight.
  void propose(const StepRecord& collected, const std::vector<SequencePtr>& running, PrefixCache& cache,
               int spare_rows);
  // `seconds` is what the step added to the time line.
  void observe(const StepRecord& collected, double seconds);

 private:
  struct Choice {
    int drafter = 0;
    int length = 0;
    double speed_up = 1;
  };
  Choice choose_length(int drafter, Sequence& sequence, int load) const;
  Choice choose(Sequence& sequence, int load) const;
  bool worth_following(int drafter, const std::vector<SequencePtr>& running) const;

  Drafters drafters_;
  int fixed_length_;
  SecondsClock clock_;
  DraftCosts costs_;
  int steps_without_drafts_ = 0;
};

}  // namespace lockstep
