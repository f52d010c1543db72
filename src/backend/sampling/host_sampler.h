#pragma once

#include <functional>
#include <span>
#include <vector>

#include "backend/step.h"

namespace lockstep {

// Samples as sampling/math.h defines. It keeps only scratch memory, and serves one thread at a time.
class HostSampler {
 public:
  // Calls its argument once for each piece, on any threads.
  using Spread = std::function<void(const std::function<void(int64_t piece)>&)>;

  Sample sample(const StepOutput& output, const Step& step, std::span<const float> logits);
  // The same result, with the vocabulary cut into `pieces`.
  Sample sample(const StepOutput& output, const Step& step, std::span<const float> logits, int64_t pieces,
                const Spread& spread);

  struct Candidate {
    TokenId token;
    float gap;
  };

 private:
  struct alignas(128) Piece {  // apart from its neighbours' cache lines
    void edit(const StepOutput& output, const Step& step);
    void find_candidates(const StepOutput& output, float best_of_all);
    void keep_top(int count);

    TokenId first = 0;
    std::span<const float> logits;
    float best = 0;
    uint64_t mass = 0;
    std::vector<float> edited;
    float best_edited = 0;
    std::vector<Candidate> candidates;
    std::vector<Candidate> undecided;
  };

  TokenId draw(const StepOutput& output, float best_edited);

  std::vector<Piece> pieces_;
};

// Fails unless the output's forced token, edits and mask fit the step and the vocabulary.
void check_output(const StepOutput& output, const Step& step, int vocabulary);

}  // namespace lockstep
