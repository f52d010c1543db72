#pragma once

#include <optional>
#include <vector>

#include "engine/request.h"
#include "engine/token_bans.h"
#include "engine/token_span.h"

namespace lockstep {

// What one choice's next token depends on besides the logits and a mask: its settings, penalties and bans.
// `text` is always the prompt and then the reply, as far as the host knows it.
class SamplingState {
 public:
  // The request must outlive this. Its token counts will be made anew, in `place`.
  SamplingState(const Request& request, int choice, int place, int vocabulary);

  int place() const { return place_; }
  // Whether an output can be described only once the token before it is known, as under a ban on a run of tokens.
  bool depends_on_reply() const { return has_runs(request_.bans.get()) || has_runs(request_.bad_words.get()); }

  // Has the step count the tokens that are not counted yet, and then `drawn`, the next one, which is on the device.
  void add_counts(Step& step, TokenSpan text, std::optional<TokenId> drawn);
  // Adds an output for `row`, which draws the token at `position`, and one for each draft that follows the row.
  void add_outputs(Step& step, int row, int position, TokenSpan text, TokenSpan drafts) const;
  // An output with the same noise, for a drafter.
  void add_guess(Step& step, int row, int position, TokenSpan text) const;

  // Cuts the drafts at the first that would end the reply.
  void trim(std::vector<TokenId>& drafts) const;
  bool stops_at(TokenId token) const;
  // What bans the last token, or null. Such a token is drawn only when a mask leaves no other.
  const char* broken_ban(TokenSpan text) const;

 private:
  static bool has_runs(const TokenBans* bans) { return bans != nullptr && bans->context() > 0; }
  void add_prompt_tokens(std::vector<TokenId>& tokens) const;
  // `uncounted` are the tokens in front of the output that the token counts lack.
  StepOutput& add_output(Step& step, int row, int position, TokenSpan uncounted, TokenSpan banned) const;
  // Returns where the mask of the allowed tokens begins, or -1 if all are allowed.
  int add_allowed_tokens(Step& step) const;
  // The last tokens of the banned runs that `text` and `drafts` have begun.
  std::vector<TokenId> banned_after(TokenSpan text, TokenSpan drafts) const;

  const Request& request_;
  int choice_;
  int place_;
  int vocabulary_;
  bool penalized_;
  int counted_ = 0;                // tokens of the text
  std::vector<LogitEdit> edits_;   // biases and single banned tokens, sorted
  std::vector<uint32_t> allowed_;  // a mask, or empty
};

}  // namespace lockstep
