#pragma once

#include <memory>
#include <span>
#include <vector>

#include "engine/sequence.h"
#include "model/executor.h"

namespace lockstep {

// A sequence of the step just collected. Its rows from `position` to what it has computed proved true.
struct DraftTask {
  Sequence* sequence = nullptr;
  int first_row = 0;
  int position = 0;
  int wanted = 0;  // drafts to put into the sequence; fewer will do
};

// Guesses a sequence's next tokens. A guess is kept only if the model draws the same token, so a drafter can change
// the speed and nothing else.
class Drafter {
 public:
  Drafter() = default;
  Drafter(const Drafter&) = delete;
  Drafter& operator=(const Drafter&) = delete;
  virtual ~Drafter() = default;

  // The chance that a draft for this sequence is accepted once those before it are; 0 if it has none. Cheap.
  virtual float confidence(Sequence& sequence) = 0;
  virtual void draft(std::span<const DraftTask> tasks) = 0;
  virtual void learn(Sequence& sequence, int drafted, int accepted) = 0;
  // Whether it reads the model's hidden states. It is then given every task of a step, also those that want nothing.
  virtual bool follows_model() const = 0;
};

using Drafters = std::vector<std::unique_ptr<Drafter>>;

std::unique_ptr<Drafter> make_ngram_drafter();
std::unique_ptr<Drafter> make_mtp_drafter(Executor& executor);

}  // namespace lockstep
