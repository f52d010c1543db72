#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "text/bpe/tokenizer_spec.h"

namespace lockstep {

// Finds added tokens in text, leftmost and longest first.
class AddedTokenFinder {
 public:
  struct Match {
    size_t begin;  // With the whitespace that the token swallows.
    size_t end;
    TokenId token;
  };
  using Filter = std::function<bool(const AddedToken& token, size_t begin)>;

  void add(AddedToken token);
  bool empty() const { return tokens_.empty(); }
  // The first occurrence from `position` on that `accept` takes.
  std::optional<Match> find_next(std::string_view text, size_t position, const Filter& accept) const;

 private:
  struct Node {
    std::vector<std::pair<char, uint32_t>> children;
    int32_t token = -1;  // Index into tokens_.
  };

  // 0 if there is none.
  uint32_t child(uint32_t node, char byte) const;

  std::vector<AddedToken> tokens_;
  std::vector<Node> trie_{1};
  std::array<bool, 256> starts_token_{};
};

}  // namespace lockstep
