#include "engine/mask_job.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "engine/token_bans.h"

namespace lockstep {
namespace {

class InlineMaskRunner final : public MaskRunner {
 public:
  void post(MaskJobs jobs) override {
    for (const auto& job : jobs) job->run();
    done_.insert(done_.end(), jobs.begin(), jobs.end());
  }
  MaskJobs take(double /*seconds*/) override { return std::exchange(done_, {}); }

 private:
  MaskJobs done_;
};

}  // namespace

std::unique_ptr<MaskRunner> make_inline_mask_runner() { return std::make_unique<InlineMaskRunner>(); }

MaskJob::MaskJob(RequestId id, const Request& request, int choice, int vocabulary)
    : request_(id), choice_(choice), mask_words_(ceil_div(vocabulary, 32)), make_constraint_(request.make_constraint) {
  if (request.allowed_tokens) allowed_ = token_mask(*request.allowed_tokens, vocabulary);
}

void MaskJob::prepare(TokenSpan reply, TokenSpan drafts, bool goes_on) {
  reply_.insert(reply_.end(), reply.begin() + length(reply_), reply.end());
  drafts_.assign(drafts.begin(), drafts.end());
  goes_on_ = goes_on;
  hurried_ = false;
}

void MaskJob::run() {
  restricts_.clear();
  try {
    accept_reply();
    if (abandoned_ || finished_ || !goes_on_) return;
    if (!add_mask()) {
      fail<UsageError>("the schema or grammar allows no token{} after the reply's first {}",
                       allowed_.empty() ? "" : " of allowed_token_ids", reply_.size());
    }
    if (takes_drafts_) add_draft_masks();
  } catch (const UsageError& refusal) {
    error_ = fmt::format("constrained decoding failed: {}", refusal.what());
    is_usage_error_ = true;
  } catch (const std::exception& failure) {
    error_ = fmt::format("constrained decoding failed: {}", failure.what());
  } catch (...) {
    error_ = "constrained decoding failed with an unknown exception";
  }
}

void MaskJob::accept_reply() {
  if (!constraint_ && !abandoned_) {
    accepted_ = 0;
    constraint_ = make_constraint_();
    if (!constraint_) fail("no constraint was made");
  }
  for (; accepted_ < length(reply_) && !abandoned_; ++accepted_) {
    if (!constraint_->accept(reply_[accepted_])) fail("token {} was refused, though its mask allowed it", accepted_);
    finished_ = constraint_->finished();
  }
}

bool MaskJob::add_mask() {
  const size_t first = restricts_.size() * mask_words_;
  words_.resize(std::max(words_.size(), first + mask_words_));
  const std::span mask = std::span(words_).subspan(first, mask_words_);
  const bool restricts = constraint_->fill_mask(mask);
  for (size_t word = 0; restricts && word < allowed_.size(); ++word) mask[word] &= allowed_[word];
  if (restricts && std::ranges::all_of(mask, [](uint32_t word) { return word == 0; })) return false;
  restricts_.push_back(restricts);
  return true;
}

// Stops at a draft that is refused, or that nothing may follow. If the model draws it, the next run finds out why.
void MaskJob::add_draft_masks() {
  try {
    int taken = 0;
    while (taken < length(drafts_) && !hurried_ && !abandoned_ && constraint_->accept(drafts_[taken])) {
      ++taken;
      if (constraint_->finished() || !add_mask()) break;
    }
    if (taken > 0) constraint_->roll_back(taken);
  } catch (...) {
    // The reply may never go where the drafts went, so the next run starts a new constraint. That happens only once.
    constraint_.reset();
    takes_drafts_ = false;
  }
}

int MaskJob::masked_drafts(TokenSpan drafts) const {
  return std::min(length(restricts_) - 1, common_prefix(drafts, drafts_));
}

std::span<const uint32_t> MaskJob::mask(int drafts) const {
  if (!restricts_.at(drafts)) return {};
  return std::span(words_).subspan(static_cast<size_t>(drafts) * mask_words_, mask_words_);
}

}  // namespace lockstep
