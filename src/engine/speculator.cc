#include "engine/speculator.h"

#include <algorithm>
#include <utility>

namespace lockstep {
namespace {

// Drafting also gives up the overlap of host work with the step, which no measured time shows.
constexpr double kLeastSpeedUp = 1.06;
// The share of time spent on trial drafts while drafting does not seem to pay.
constexpr double kTrialBudget = 0.008;
constexpr double kLeastTrialCost = 0.25;
// A drafter that knows its chances without trying gets a trial only to measure the cost again.
constexpr float kLeastTrialConfidence = 0.6F;

}  // namespace

Drafters make_drafters(Speculation speculation, Executor& executor) {
  const bool has_head = executor.facts().has_draft_head;
  if (speculation == Speculation::kMtp && !has_head)
    fail("this model has no MTP head; use --speculation ngram or auto");
  const bool automatic = speculation == Speculation::kAuto;
  Drafters drafters;
  if (automatic || speculation == Speculation::kNgram) drafters.push_back(make_ngram_drafter());
  if (has_head && (automatic || speculation == Speculation::kMtp)) drafters.push_back(make_mtp_drafter(executor));
  return drafters;
}

Speculator::Speculator(Drafters drafters, int fixed_length, SecondsClock clock)
    : drafters_(std::move(drafters)),
      fixed_length_(std::min(fixed_length, kMaxTentative)),
      clock_(std::move(clock)),
      costs_(length(drafters_)) {}

Speculator::Choice Speculator::choose_length(int drafter, Sequence& sequence, int load) const {
  const double chance = drafters_[drafter]->confidence(sequence);
  if (fixed_length_ > 0) {
    return {drafter, chance > 0 || drafters_[drafter]->follows_model() ? fixed_length_ : 0, 1 + chance};
  }
  const double cost = costs_.cost(drafter, load);
  Choice best{.drafter = drafter, .speed_up = kLeastSpeedUp};
  double tokens = 1;
  double all_accepted = 1;
  for (int drafts = 1; drafts <= kMaxTentative; ++drafts) {
    all_accepted *= chance;
    tokens += all_accepted;
    const double speed_up = tokens / (1 + drafts * cost);
    if (speed_up > best.speed_up) best = {drafter, drafts, speed_up};
  }
  return best;
}

Speculator::Choice Speculator::choose(Sequence& sequence, int load) const {
  Choice best;
  for (int drafter = 0; drafter < length(drafters_); ++drafter) {
    Choice choice = choose_length(drafter, sequence, load);
    const double trial_cost = std::max(costs_.cost(drafter, load), kLeastTrialCost);
    if (choice.length == 0 && fixed_length_ == 0 && steps_without_drafts_ * kTrialBudget >= trial_cost &&
        (drafters_[drafter]->follows_model() || drafters_[drafter]->confidence(sequence) >= kLeastTrialConfidence)) {
      choice = {drafter, 1, 1};
    }
    if (choice.length > 0 && (best.length == 0 || choice.speed_up > best.speed_up)) best = choice;
  }
  return best;
}

bool Speculator::worth_following(int drafter, const std::vector<SequencePtr>& running) const {
  return drafters_[drafter]->follows_model() && std::any_of(running.begin(), running.end(), [&](const auto& sequence) {
           return sequence->end > sequence->prompt_tokens() + 2 &&
                  choose_length(drafter, *sequence, length(running)).length > 0;
         });
}

bool Speculator::wants_results(const std::vector<SequencePtr>& running) {
  for (int drafter = 0; drafter < length(drafters_); ++drafter) {
    if (worth_following(drafter, running)) return true;
  }
  // Judged a token early, by the tokens that the host has.
  return !drafters_.empty() && std::any_of(running.begin(), running.end(), [&](const auto& sequence) {
    return sequence->may_draft() && (fixed_length_ > 0 || choose(*sequence, length(running)).length > 0);
  });
}

void Speculator::propose(const StepRecord& collected, const std::vector<SequencePtr>& running, PrefixCache& cache,
                         int spare_rows) {
  if (drafters_.empty()) return;
  const int load = length(running);
  const bool pure_decode = std::all_of(running.begin(), running.end(), [](const auto& s) { return s->decoding(); });
  if (fixed_length_ == 0 && pure_decode && costs_.needs_plain_step(load)) spare_rows = 0;

  std::vector<std::vector<DraftTask>> tasks(drafters_.size());
  std::vector<int> wanted(drafters_.size());
  for (const StepEntry& entry : collected.entries) {
    Sequence& sequence = *entry.sequence;
    if (sequence.finished) continue;
    Choice choice = sequence.may_draft() ? choose(sequence, load) : Choice{};
    const int known = length(sequence.tokens);
    choice.length = std::max(0, std::min({choice.length, spare_rows, sequence.end - known - 1}));
    if (choice.length > 0 && !cache.grow(sequence.memory, known + choice.length, load - 1)) choice.length = 0;
    spare_rows -= choice.length;
    wanted[choice.drafter] += choice.length;
    if (choice.length > 0) sequence.drafter = drafters_[choice.drafter].get();
    for (int drafter = 0; drafter < length(drafters_); ++drafter) {
      const int drafts = drafter == choice.drafter ? choice.length : 0;
      if (drafts > 0 || drafters_[drafter]->follows_model()) {
        tasks[drafter].push_back({&sequence, entry.first_row, entry.position, drafts});
      }
    }
  }

  for (int drafter = 0; drafter < length(drafters_); ++drafter) {
    if (wanted[drafter] == 0 && !worth_following(drafter, running)) continue;
    const double start = clock_();
    drafters_[drafter]->draft(tasks[drafter]);
    if (wanted[drafter] == 0) continue;
    steps_without_drafts_ = 0;
    if (collected.prefill_rows == 0) costs_.add_drafting(drafter, load, wanted[drafter], clock_() - start);
  }
  for (const StepEntry& entry : collected.entries) {
    Sequence& sequence = *entry.sequence;
    if (!sequence.drafts.empty()) sequence.sampling->trim(sequence.drafts);
  }
}

void Speculator::observe(const StepRecord& collected, double seconds) {
  if (collected.decoding == 0) return;
  if (collected.drafts == 0) ++steps_without_drafts_;
  if (collected.prefill_rows > 0) return;
  if (collected.drafts == 0) {
    costs_.add_plain_step(collected.decoding, seconds);
  } else {
    costs_.add_verify_step(collected.decoding, collected.drafts, seconds);
  }
}

}  // namespace lockstep
