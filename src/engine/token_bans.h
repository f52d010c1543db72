#pragma once

#include <cstdint>
#include <vector>

#include "engine/token_span.h"

namespace lockstep {

// A bit for each token of the vocabulary, set for those given.
std::vector<uint32_t> token_mask(TokenSpan tokens, int vocabulary);

// Tokens that are never drawn, and sequences of tokens that are never completed.
class TokenBans {
 public:
  // Each sequence has at least two tokens.
  TokenBans(std::vector<TokenId> tokens, std::vector<std::vector<TokenId>> sequences);

  const std::vector<TokenId>& always() const { return tokens_; }  // sorted
  const std::vector<std::vector<TokenId>>& sequences() const { return sequences_; }
  // How many of a text's last tokens `after` looks at.
  int context() const { return context_; }
  // The tokens that would complete a sequence. `text` is not empty.
  std::vector<TokenId> after(TokenSpan text) const;

 private:
  std::vector<TokenId> tokens_;
  std::vector<std::vector<TokenId>> sequences_;  // sorted by their last token but one
  int context_ = 0;
};

}  // namespace lockstep
