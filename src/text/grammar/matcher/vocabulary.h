#pragma once

#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "text/tokenizer.h"

namespace lockstep::grammar {

inline void allow_token(std::span<uint32_t> mask, TokenId token) { mask[token / 32] |= 1U << (token % 32); }

// Tokens by their bytes, in depth-first order.
struct TokenTrie {
  struct Node {
    TokenId token;   // the vocabulary's spare bit where no token ends
    uint32_t end;    // the first node that is not below this one
    uint16_t depth;  // in bytes, less 1
    uint8_t byte;
    uint8_t longest;  // the most characters of a token here or below, up to 255
  };

  std::vector<Node> nodes;
  std::vector<std::pair<TokenId, TokenId>> twins;  // a token that has no node, and the one with the same bytes
};

// A tokenizer's tokens, arranged for filling masks. Control tokens are in neither trie.
class Vocabulary {
 public:
  explicit Vocabulary(Tokenizer tokenizer);

  const Tokenizer& tokenizer() const { return tokenizer_; }
  // The words of a mask here, which has a spare bit after the last token's.
  size_t words() const { return tokenizer_.size() / 32 + 1; }
  TokenId spare_bit() const { return tokenizer_.size(); }
  int longest_bytes() const { return longest_bytes_; }

  // Plain tokens have only plain characters, of which the last may be incomplete.
  const TokenTrie& plain() const { return plain_; }
  const TokenTrie& others() const { return others_; }
  int longest_plain() const { return static_cast<int>(plain_up_to_.size()) - 1; }
  const std::vector<uint32_t>& plain_up_to(int chars) const { return plain_up_to_[std::min(chars, longest_plain())]; }
  // Control tokens, and those with no bytes.
  const std::vector<TokenId>& control_tokens() const { return control_tokens_; }

 private:
  Tokenizer tokenizer_;
  TokenTrie plain_;
  TokenTrie others_;
  std::vector<std::vector<uint32_t>> plain_up_to_;
  std::vector<TokenId> control_tokens_;
  int longest_bytes_ = 0;
};

}  // namespace lockstep::grammar
