#include "engine/draft_costs.h"

#include <algorithm>
#include <bit>
#include <cstdlib>

namespace lockstep {
namespace {

constexpr double kFirstGuess = 0.1;
constexpr double kLearningRate = 0.25;
constexpr int kStepsBetweenPlain = 64;
constexpr int kStepsAfterLoadChange = 4;

size_t load_class(int sequences) {
  return std::min<size_t>(std::bit_width(static_cast<unsigned>(std::max(sequences, 1))) - 1, 8);
}

}  // namespace

DraftCosts::DraftCosts(int drafters) {
  // Rows are nearly free while a step is bound by memory, and less so the more there are.
  for (size_t load = 0; load < verifying_.size(); ++load) {
    verifying_[load] = kFirstGuess * static_cast<double>(std::max<size_t>(load, 1));
  }
  drafting_.resize(drafters);
}

double DraftCosts::cost(int drafter, int sequences) const {
  return verifying_[load_class(sequences)] + drafting_[drafter][load_class(sequences)];
}

bool DraftCosts::comparable(int sequences) const {
  return plain_sequences_ > 0 && std::abs(sequences - plain_sequences_) * 8 <= sequences;
}

bool DraftCosts::needs_plain_step(int sequences) const {
  return plain_sequences_ == 0 ||
         steps_since_plain_ >= (comparable(sequences) ? kStepsBetweenPlain : kStepsAfterLoadChange);
}

void DraftCosts::add_plain_step(int sequences, double seconds) {
  // Interruptions and graph captures only ever add time, so a quick step is believed sooner than a slow one.
  if (!comparable(sequences) || seconds < plain_seconds_ / 2) {
    plain_seconds_ = seconds;
  } else {
    plain_seconds_ +=
        (std::min(seconds, 2 * plain_seconds_) - plain_seconds_) * (seconds < plain_seconds_ ? 0.5 : 0.25);
  }
  plain_sequences_ = sequences;
  steps_since_plain_ = 0;
}

void DraftCosts::update(ByLoad& costs, int sequences, int drafts, double seconds) const {
  if (!comparable(sequences) || plain_seconds_ <= 0) return;
  double& cost = costs[load_class(sequences)];
  const double seen = std::clamp(seconds / plain_seconds_ * sequences / drafts, 0.0, 2 * cost + 0.5);
  cost += (seen - cost) * kLearningRate;
}

void DraftCosts::add_verify_step(int sequences, int drafts, double seconds) {
  ++steps_since_plain_;
  update(verifying_, sequences, drafts, seconds - plain_seconds_);
}

void DraftCosts::add_drafting(int drafter, int sequences, int drafts, double seconds) {
  update(drafting_[drafter], sequences, drafts, seconds);
}

}  // namespace lockstep
