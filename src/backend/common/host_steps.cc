#include "backend/common/host_steps.h"

#include <utility>

#include "backend/common/validation.h"
#include "base/error.h"

namespace lockstep {

std::vector<TokenId> HostSteps::with_drawn(std::vector<TokenId> tokens) const {
  for (TokenId& token : tokens) {
    if (token >= 0) continue;
    if (drawn_token(token) >= std::ssize(drawn_)) fail("the previous step had no output {}", drawn_token(token));
    token = drawn_[drawn_token(token)];
  }
  return tokens;
}

void HostSteps::launch(const Step& step, int program_id, const StepProgram& program, Operations& operations) {
  if (finished_.size() == 2) fail("a third step was launched before the first was collected");
  validate(step, program_id);
  tokens_ = with_drawn(step.tokens);
  counted_tokens_ = with_drawn(step.counted_tokens);
  step_ = &step;
  result_ = {.samples = std::vector<Sample>(step.outputs.size())};
  result_.routed_experts.resize(step.tokens.size() * step.routed_experts);
  routed_experts_ = 0;
  program(operations);
  drawn_.clear();
  for (const Sample& sample : result_.samples) drawn_.push_back(sample.drawn.token);
  finished_.push_back(std::move(result_));
}

void HostSteps::keep_routed_experts(int rows, int active, const std::function<int(int, int)>& expert_of) {
  if (step_->routed_experts == 0) return;
  validate_routed_experts(*step_, rows, routed_experts_ + active);
  for (int row = 0; row < rows; ++row) {
    uint16_t* kept = &result_.routed_experts[int64_t{row} * step_->routed_experts + routed_experts_];
    for (int rank = 0; rank < active; ++rank) kept[rank] = static_cast<uint16_t>(expert_of(row, rank));
  }
  routed_experts_ += active;
}

StepResult HostSteps::collect() {
  if (finished_.empty()) fail("there is no step to collect");
  StepResult oldest = std::move(finished_.front());
  finished_.pop_front();
  return oldest;
}

void HostSteps::require_idle() const {
  if (!finished_.empty()) fail("weights cannot be refilled while a step is outstanding");
}

}  // namespace lockstep
