#pragma once

#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "base/token_constraint.h"
#include "engine/request.h"
#include "engine/token_bans.h"
#include "engine/token_span.h"

namespace lockstep {

// What one choice's next token depends on besides the logits: its settings, penalties, bans and constraint.
class SamplingState {
 public:
  // The request must outlive this.
  SamplingState(const Request& request, int choice, int vocabulary);

  // Whether an output can be described only once the token before it is known.
  bool depends_on_reply() const {
    return penalized_ || constraint_ != nullptr || (request_.bans && request_.bans->context() > 0);
  }

  // Cuts the drafts at the first that could not be followed by another token.
  void trim(std::vector<TokenId>& drafts);
  // Adds an output for `row`, which draws the token at `position`, and one for each draft that follows the row.
  void add_outputs(Step& step, int row, int position, TokenSpan drafts);
  // An output with the same noise and no mask, for a drafter.
  void add_guess(Step& step, int row, int position) const;

  void accept(TokenId token);
  bool stops_at(TokenId token) const;
  // Set when the constraint has failed or allows only banned tokens, which ends this choice and no other.
  const std::string& error() const { return error_; }

 private:
  struct Usage {
    int in_reply = 0;
    float bias = 0;
  };
  // For a token that has occurred in the reply, or will have if `drafted` more of it are accepted.
  LogitEdit edit_for(TokenId token, int drafted) const;
  // For the token that follows `drafts`.
  void add_output(Step& step, int row, int position, TokenSpan drafts) const;
  // The last tokens of the sequences that the text so far and `drafts` have begun.
  std::vector<TokenId> banned_after(TokenSpan drafts) const;
  void add_masks(Step& step, TokenSpan drafts);
  template <class Action>
  void with_constraint(const Action& action);

  const Request& request_;
  int choice_;
  int mask_words_;
  bool penalized_;
  std::unordered_map<TokenId, Usage> usages_;
  std::vector<LogitEdit> edits_;  // kept as a step wants them, since a long prompt makes thousands
  std::vector<TokenId> recent_;   // the end of the text, as far back as a ban can look
  std::unique_ptr<TokenConstraint> constraint_;
  std::string error_;
};

}  // namespace lockstep
