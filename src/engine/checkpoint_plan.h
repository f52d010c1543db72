#pragma once

#include <span>
#include <vector>

namespace lockstep {

// About as many tokens as a step's fixed cost would compute.
inline constexpr int kTokensWorthAStep = 256;

struct PromptOutlook {
  int tokens = 0;
  int resumed = 0;  // where computing starts
  int matched = 0;  // leading tokens that the cache knows
  int queued = 0;   // leading tokens that the next prompt in the queue shares
  std::span<const int> hints;
};

// The lengths, ascending, at which a recurrent model's prefill should pause for a checkpoint. Each pause costs a step,
// so there are at most five.
std::vector<int> plan_checkpoints(const PromptOutlook& prompt);

}  // namespace lockstep
