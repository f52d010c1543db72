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
  program(operations);
  drawn_.clear();
  for (const Sample& sample : result_.samples) drawn_.push_back(sample.drawn.token);
  finished_.push_back(std::move(result_));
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
