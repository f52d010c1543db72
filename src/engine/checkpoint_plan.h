#pragma once

#include <span>
#include <vector>

namespace lockstep {

// The lengths, ascending, at which a recurrent model's prefill should pause for a checkpoint. Computing starts at
// `resumed`, and the cache knows the first `matched` tokens. Each pause costs a step, so there are at most four.
std::vector<int> plan_checkpoints(int resumed, int matched, int prompt_tokens, std::span<const int> hints);

}  // namespace lockstep
