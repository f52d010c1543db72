#include <utility>

#include "engine/drafter.h"
#include "engine/step_builder.h"

namespace lockstep {
namespace {

// Runs the model's multi-token-prediction head. Its row at position t pairs the hidden state at t with token t + 1
// and guesses token t + 2, using the noise that the model will use for that token.
class MtpDrafter final : public Drafter {
 public:
  explicit MtpDrafter(Executor& executor) : executor_(executor) {}

  float confidence(Sequence& sequence) override {
    return sequence.head_hits ? sequence.head_hits->rate() : overall_.rate();
  }

  void draft(std::span<const DraftTask> tasks) override {
    Round round = first_round(tasks);
    if (round.step.tokens.empty()) return;
    int outstanding = 0;
    try {
      executor_.launch(Program::kFirstDraft, round.step);
      ++outstanding;
      for (int depth = 1; outstanding > 0; ++depth) {
        Round next = deeper_round(round, depth);
        if (!next.tasks.empty()) {
          executor_.launch(Program::kDeeperDraft, next.step);
          ++outstanding;
        }
        --outstanding;
        take_drafts(round, executor_.collect());
        round = std::move(next);
      }
    } catch (...) {
      // A result left behind would be taken for the next step's.
      if (outstanding > 0) executor_.collect();
      throw;
    }
  }

  void learn(Sequence& sequence, int drafted, int accepted) override {
    if (!sequence.head_hits) sequence.head_hits.emplace(overall_.rate(), kSequenceMemory);
    for (int index = 0; index < std::min(drafted, accepted + 1); ++index) {
      sequence.head_hits->add(index < accepted);
      if (!sequence.head_has_gap) overall_.add(index < accepted);
    }
    // A miss with gaps says little about the head. Were it counted, a head that was left idle would stay idle.
    if (sequence.head_has_gap) overall_.add_share(std::max(kPrior, sequence.head_hits->rate()));
  }

  bool follows_model() const override { return true; }

 private:
  static constexpr float kPrior = 0.6F;
  static constexpr float kSequenceMemory = 24;
  static constexpr float kOverallMemory = 128;

  struct Round {
    Step step;
    std::vector<const DraftTask*> tasks;  // one per output
  };

  void take_drafts(const Round& round, const StepResult& result) const {
    for (size_t output = 0; output < round.tasks.size(); ++output) {
      const TokenId token = result.samples[output].drawn.token;
      round.tasks[output]->sequence->drafts.push_back(std::clamp(token, 0, executor_.facts().vocabulary - 1));
    }
  }

  // Fills the head's cache for the rows that proved true, and draws the first draft from the last of them.
  static Round first_round(std::span<const DraftTask> tasks) {
    Round round;
    for (const DraftTask& task : tasks) {
      Sequence& sequence = *task.sequence;
      const int rows = std::min(sequence.memory.computed, length(sequence.tokens) - 1) - task.position;
      if (rows <= 0) continue;
      sequence.head_has_gap |= task.position > sequence.head_rows;
      sequence.head_rows = task.position + rows;
      add_sequence(round.step, sequence, task.position, rows);
      for (int row = 0; row < rows; ++row) {
        round.step.tokens.push_back(sequence.tokens[task.position + row + 1]);
        round.step.source_rows.push_back(task.first_row + row);
      }
      if (task.wanted == 0) continue;
      sequence.sampling->add_guess(round.step, length(round.step.tokens) - 1, length(sequence.tokens), sequence.tokens);
      round.tasks.push_back(&task);
    }
    return round;
  }

  static Round deeper_round(const Round& previous, int depth) {
    Round round;
    for (int output = 0; output < length(previous.tasks); ++output) {
      const DraftTask& task = *previous.tasks[output];
      if (task.wanted <= depth) continue;
      const Sequence& sequence = *task.sequence;
      const int guessed = length(sequence.tokens) + depth;
      add_sequence(round.step, sequence, guessed - 2, 1);
      round.step.tokens.push_back(drawn_token(output));
      round.step.source_rows.push_back(previous.step.outputs[output].row);
      sequence.sampling->add_guess(round.step, length(round.tasks), guessed, sequence.tokens);
      round.tasks.push_back(&task);
    }
    return round;
  }

  Executor& executor_;
  HitRate overall_{kPrior, kOverallMemory};
};

}  // namespace

std::unique_ptr<Drafter> make_mtp_drafter(Executor& executor) { return std::make_unique<MtpDrafter>(executor); }

}  // namespace lockstep
