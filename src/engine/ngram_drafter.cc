#include <bit>

#include "engine/drafter.h"

namespace lockstep {
namespace {

// Continues the text as it went on when its ending last occurred. Each guess is marked against the token that
// really came, drafted or not, so finding out that guesses miss costs no step.
class NgramDrafter final : public Drafter {
 public:
  float confidence(Sequence& sequence) override {
    catch_up(sequence);
    const int matched = sequence.ngrams.match().length;
    return matched == 0 ? 0 : hits_for(matched).rate();
  }

  void draft(std::span<const DraftTask> tasks) override {
    for (const DraftTask& task : tasks) {
      Sequence& sequence = *task.sequence;
      const int known = length(sequence.tokens);
      // A short cycle runs on into the drafts themselves.
      for (int from = sequence.ngrams.match().next; length(sequence.drafts) < task.wanted; ++from) {
        const TokenId token = from < known ? sequence.tokens[from] : sequence.drafts[from - known];
        sequence.drafts.push_back(token);
      }
    }
  }

  void learn(Sequence& sequence, int /*drafted*/, int /*accepted*/) override { catch_up(sequence); }
  bool follows_model() const override { return false; }

 private:
  static constexpr float kMemory = 48;

  HitRate& hits_for(int matched) {
    const int doublings = static_cast<int>(std::bit_width(static_cast<unsigned>(matched))) - 2;
    return hits_[std::min(doublings, length(hits_) - 1)];
  }

  static std::shared_ptr<const NgramIndex> index_prompt(AcceptedRequest& job) {
    if (!job.prompt_ngrams) {
      NgramIndex index;
      index.extend(job.request.prompt);
      job.prompt_ngrams = std::make_shared<const NgramIndex>(std::move(index));
    }
    return job.prompt_ngrams;
  }

  void catch_up(Sequence& sequence) {
    const TokenSpan tokens = sequence.tokens;
    NgramIndex& index = sequence.ngrams;
    if (index.size() == 0) index = NgramIndex(index_prompt(*sequence.job));
    while (index.size() < length(tokens)) {
      const NgramIndex::Match match = index.match();
      if (match.length > 0) hits_for(match.length).add(tokens[match.next] == tokens[index.size()]);
      index.extend(tokens.first(index.size() + 1));
    }
  }

  // For matches of 2-3, 4-7, 8-15 and more tokens.
  std::array<HitRate, 4> hits_{{{0.2F, kMemory}, {0.5F, kMemory}, {0.7F, kMemory}, {0.9F, kMemory}}};
};

}  // namespace

std::unique_ptr<Drafter> make_ngram_drafter() { return std::make_unique<NgramDrafter>(); }

}  // namespace lockstep
