#pragma once

#include <cstdint>
#include <deque>
#include <span>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "text/grammar/matcher/parser.h"
#include "text/grammar/matcher/vocabulary.h"

namespace lockstep::grammar {

// Finds the tokens that may follow a state. It builds a DFA over bytes as far as the tokens lead, whose states are
// coarsened parser states, so most of a walk through the vocabulary is looking up a table.
class Lookahead {
 public:
  explicit Lookahead(const Vocabulary& vocabulary) : vocabulary_(vocabulary) { clear(); }

  // Sets the state that the other functions look ahead from. Returns a hash that is equal where their answers are.
  uint64_t stand_at(const ParserState& state);
  // These two throw UsageError if the grammar is so ambiguous that they would take seconds.
  bool allows(std::string_view bytes);
  // For all but the control tokens. Returns the work that it took.
  size_t fill(std::span<uint32_t> mask);

 private:
  static constexpr int32_t kUnknown = -1;
  static constexpr int32_t kDead = 0;

  void clear();
  int32_t number(ParserState state);
  int32_t work_out(int32_t from, uint8_t byte);
  // Passes over the tokens of up to `known_chars` characters.
  size_t walk(const TokenTrie& trie, int known_chars, std::span<uint32_t> mask);

  const Vocabulary& vocabulary_;
  std::deque<ParserState> states_;
  std::vector<int32_t> table_;  // [state][byte]
  std::unordered_map<uint64_t, int32_t> by_state_;
  std::unordered_map<uint64_t, int32_t> by_items_;  // before their moves are followed
  size_t held_items_ = 0;
  size_t work_ = 0;
  int32_t root_ = kDead;
};

}  // namespace lockstep::grammar
