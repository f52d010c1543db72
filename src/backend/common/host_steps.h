#pragma once

#include <deque>
#include <functional>
#include <span>
#include <vector>

#include "backend/step_queue.h"

namespace lockstep {

// The steps of a back end that runs each to its end when it is launched, and keeps its result until that is collected.
class HostSteps {
 public:
  void launch(const Step& step, int program_id, const StepProgram& program, Operations& operations);
  StepResult collect();
  // Fails if a step is outstanding.
  void require_idle() const;

  // These serve the running program.
  const Step& step() const { return *step_; }
  std::span<const TokenId> tokens() const { return tokens_; }  // both with the drawn ones filled in
  std::span<const TokenId> counted_tokens() const { return counted_tokens_; }
  StepResult& result() { return result_; }
  // For each MoE layer in turn. `expert_of(row, rank)` is asked only if the step keeps the routed experts.
  void keep_routed_experts(int rows, int active, const std::function<int(int, int)>& expert_of);

 private:
  std::vector<TokenId> with_drawn(std::vector<TokenId> tokens) const;

  const Step* step_ = nullptr;
  std::vector<TokenId> tokens_;
  std::vector<TokenId> counted_tokens_;
  std::vector<TokenId> drawn_;  // by the previous step
  StepResult result_;
  int routed_experts_ = 0;  // columns filled so far
  std::deque<StepResult> finished_;
};

}  // namespace lockstep
