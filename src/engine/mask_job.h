#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/token_constraint.h"
#include "engine/request.h"
#include "engine/token_span.h"

namespace lockstep {

// One reply's constraint, with the work that it is to do next and the results of the last. The scheduler and a
// MaskRunner hand it back and forth, and only its holder may touch it, apart from `hurry` and `abandon`.
class MaskJob {
 public:
  MaskJob(RequestId id, const Request& request, int choice, int vocabulary);

  RequestId request() const { return request_; }
  int choice() const { return choice_; }

  // The next run will accept what is new in `reply`. If the reply `goes_on`, it will then fill the mask of the next
  // token, and of the token after each draft.
  void prepare(TokenSpan reply, TokenSpan drafts, bool goes_on);
  // Makes every call into the constraint, and never throws.
  void run();
  // A run stops between two calls: after the first mask, or at once and for good.
  void hurry() { hurried_ = true; }
  void abandon() { abandoned_ = true; }

  // Whether the constraint took the reply's last token, and whether that completed it.
  bool accepted() const { return accepted_ == length(reply_); }
  bool finished() const { return finished_; }
  // Why the reply cannot go on; empty if it can. What happens to a draft is never an error.
  const std::string& error() const { return error_; }
  bool is_usage_error() const { return is_usage_error_; }
  // How many of `drafts` have a mask for the token after them.
  int masked_drafts(TokenSpan drafts) const;
  // For the token after that many drafts. An empty one allows every token.
  std::span<const uint32_t> mask(int drafts) const;

 private:
  void accept_reply();
  // False if the mask leaves no token.
  bool add_mask();
  void add_draft_masks();

  const RequestId request_;
  const int choice_;
  const int mask_words_;
  const std::function<std::unique_ptr<TokenConstraint>()> make_constraint_;
  std::vector<uint32_t> allowed_;  // the mask of the request's allowed tokens, or empty
  std::atomic<bool> hurried_ = false;
  std::atomic<bool> abandoned_ = false;

  std::vector<TokenId> reply_;
  std::vector<TokenId> drafts_;
  bool goes_on_ = true;

  std::unique_ptr<TokenConstraint> constraint_;
  int accepted_ = 0;  // tokens of the reply
  bool finished_ = false;
  bool takes_drafts_ = true;
  std::vector<uint32_t> words_;
  std::vector<bool> restricts_;  // for each mask in `words_`, whether it was filled
  std::string error_;
  bool is_usage_error_ = false;
};

using MaskJobs = std::vector<std::shared_ptr<MaskJob>>;

// Runs jobs for a scheduler, in any order and at any time.
class MaskRunner {
 public:
  virtual ~MaskRunner() = default;

  virtual void post(MaskJobs jobs) = 0;
  // The jobs that have run since the last call. While there are none it may wait, for `seconds` at most.
  virtual MaskJobs take(double seconds) = 0;
};

// Runs each job inside `post`, for a scheduler that has nobody else to serve.
std::unique_ptr<MaskRunner> make_inline_mask_runner();

}  // namespace lockstep
