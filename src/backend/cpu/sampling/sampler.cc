#include "backend/cpu/sampling/sampler.h"

#include <algorithm>

namespace lockstep::cpu {
namespace {

constexpr int64_t kLeastPieceLogits = 4096;

void check_sequences(const Step& step) {
  int row = 0;
  for (const StepSequence& sequence : step.sequences) {
    const bool drafts_fit = sequence.tentative >= 0 &&
                            sequence.tentative <= std::min(sequence.rows - 1, kMaxTentative) && sequence.kept >= 0 &&
                            sequence.kept <= kMaxTentative;
    if (sequence.first_row != row || sequence.position < 0 || !drafts_fit) {
      fail("the sequence at row {} of a step is malformed", row);
    }
    row += sequence.rows;
  }
  if (row != 0 && row != std::ssize(step.tokens)) {
    fail("a step's sequences cover {} of its {} tokens", row, step.tokens.size());
  }
}

}  // namespace

void StepQueue::launch(const Step& step, const std::function<void()>& program) {
  if (finished_.size() == 2) fail("a third step was launched before the first was collected");
  check_sequences(step);
  tokens_ = step.tokens;
  for (TokenId& token : tokens_) {
    if (token >= 0) continue;
    if (drawn_token(token) >= std::ssize(drawn_)) fail("the previous step had no output {}", drawn_token(token));
    token = drawn_[drawn_token(token)];
  }
  result_ = {std::vector<Sample>(step.outputs.size()), {}};
  const DefaultArithmetic arithmetic;
  step_ = &step;
  try {
    program();
  } catch (...) {
    step_ = nullptr;
    throw;
  }
  step_ = nullptr;
  drawn_.clear();
  for (const Sample& sample : result_.samples) drawn_.push_back(sample.drawn.token);
  finished_.push_back(std::move(result_));
}

StepResult StepQueue::collect() {
  if (finished_.empty()) fail("there is no step to collect");
  StepResult oldest = std::move(finished_.front());
  finished_.pop_front();
  return oldest;
}

const Step& StepQueue::step() const {
  if (step_ == nullptr) fail("an operation was called outside a step");
  return *step_;
}

std::span<const StepOutput> StepQueue::outputs(int first, int64_t count) const {
  const std::span all(step().outputs);
  if (first < 0 || count < 0 || first + count > std::ssize(all)) {
    fail("a step with {} outputs has no {} from number {} on", all.size(), count, first);
  }
  return all.subspan(first, count);
}

void StepQueue::sample(const FloatRows& logits, int first) {
  const std::span wanted = outputs(first, logits.count);
  if (step_->keep_logits) result_.logits.resize(step_->outputs.size() * logits.width);
  const int64_t pieces = std::min<int64_t>(pool_.threads(), ceil_div(logits.width, kLeastPieceLogits));
  const auto spread = [&](const auto& work) { pool_.for_each(pieces, 1, [&](int64_t piece, int) { work(piece); }); };
  // A loop of one item stays on this thread, and leaves the pool free.
  pool_.for_each(logits.count, row_grain(logits.width), [&](int64_t index, int thread) {
    const std::span<const float> row(logits.row(index), logits.width);
    result_.samples[first + index] = logits.count == 1
                                         ? shared_sampler_.sample(wanted[index], *step_, row, pieces, spread)
                                         : samplers_[thread].sample(wanted[index], *step_, row);
    if (step_->keep_logits) std::copy(row.begin(), row.end(), &result_.logits[(first + index) * logits.width]);
  });
}

}  // namespace lockstep::cpu
