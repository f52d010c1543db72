#include "engine/checkpoint_plan.h"

#include <algorithm>

#include "backend/step.h"

namespace lockstep {
namespace {

// Tokens that a checkpoint must save to be worth a step: few where a branch has been seen, more for a guess.
constexpr int kBranchGain = 32;
constexpr int kTailGain = 2048;
constexpr int kTailTokens = 32;  // room for a timestamp or a question and the template's closing tokens

}  // namespace

std::vector<int> plan_checkpoints(const PromptOutlook& prompt) {
  std::vector<int> pauses;
  const auto consider = [&](int at, int gain) {
    // The checkpoint at the end of the prompt covers its last tokens.
    if (at - prompt.resumed < gain || at >= prompt.tokens - kMaxTentative) return;
    const auto makes_needless = [&](int pause) {
      return pause <= at && at - pause < std::min(gain, kTokensWorthAStep);
    };
    if (std::none_of(pauses.begin(), pauses.end(), makes_needless)) pauses.push_back(at);
  };
  consider(prompt.matched, kBranchGain);
  consider(prompt.queued, kTokensWorthAStep);
  if (!prompt.hints.empty()) {
    const auto [first, last] = std::minmax_element(prompt.hints.begin(), prompt.hints.end());
    consider(std::max(0, *first), kTokensWorthAStep);
    consider(std::max(0, *last), kTokensWorthAStep);
  }
  // Once a branch has been seen, the next request is more likely to branch there too.
  const bool branch_near_end =
      prompt.matched - prompt.resumed >= kBranchGain && prompt.tokens - prompt.matched < kTokensWorthAStep;
  if (!branch_near_end) consider((prompt.tokens - kTailTokens) / kPageTokens * kPageTokens, kTailGain);
  std::sort(pauses.begin(), pauses.end());
  return pauses;
}

}  // namespace lockstep
