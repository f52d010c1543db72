#pragma once

#include <span>
#include <vector>

#include "backend/step.h"

namespace lockstep {

// Samples as sampling/math.h defines. It keeps only scratch memory, and serves one thread at a time.
class HostSampler {
 public:
  Sample sample(const StepOutput& output, const Step& step, std::span<const float> logits);

  struct Candidate {
    TokenId token;
    float gap;
  };

 private:
  TokenId draw(const StepOutput& output, const Step& step, std::span<const float> logits);
  void edit(const StepOutput& output, const Step& step, std::span<const float> logits);

  std::vector<float> edited_;
  std::vector<Candidate> candidates_;
  std::vector<Candidate> undecided_;
};

// Fails unless the output's forced token, edits and mask fit the step and the vocabulary.
void check_output(const StepOutput& output, const Step& step, int vocabulary);

}  // namespace lockstep
