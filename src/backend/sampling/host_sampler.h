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

  // `counts` is the row of token counts that the output names, if it names one.
  Sample sample(const StepOutput& output, const Step& step, std::span<const float> logits,
                std::span<const float> counts = {});
  // The same result, with the vocabulary cut into `pieces`.
  Sample sample(const StepOutput& output, const Step& step, std::span<const float> logits,
                std::span<const float> counts, int64_t pieces, const Spread& spread);

  struct Candidate {
    TokenId token;
    float gap;
  };

 private:
  struct alignas(128) Piece {  // apart from its neighbours' cache lines
    void edit(const StepOutput& output, const Step& step, std::span<const float> counts);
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

  // Above temperature 0, it leaves the tokens that top-k and top-p keep in the first piece.
  TokenId draw(const StepOutput& output, float best_edited);
  // These two follow `draw`.
  std::vector<TokenId> sampling_mask(const StepOutput& output, TokenId drawn) const;
  Sample processed_sample(const StepOutput& output, TokenId drawn, float best_edited, const Spread& spread);
  double log_of_mass() const;  // of all pieces

  std::vector<Piece> pieces_;
  std::vector<float> processed_;  // the candidate logits, with -infinity for tokens that have no logprob
};

// Applies the update to its place's row. `tokens` are the step's counted tokens, with the drawn ones filled in.
void update_counts(const CountUpdate& update, std::span<const TokenId> tokens, std::span<float> counts);

// Fails unless the output's forced token, edits and mask fit the step and the vocabulary.
void check_output(const StepOutput& output, const Step& step, int vocabulary);

}  // namespace lockstep
