// Earley's algorithm over rules. An item points to the callers that wait for it and not to a place in the text, so
// equal situations have equal states wherever they arise, and a state keeps alive only what can still be returned to.
#pragma once

#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

#include "text/grammar/matcher/rule.h"

namespace lockstep::grammar {

inline constexpr int kMostNesting = 1000;
inline constexpr size_t kMostItems = 50'000;

struct Callers;

struct Item {
  uint64_t hash() const;

  Frame frame;
  uint64_t call = 0;                       // the hash of the frame with which it was called
  std::shared_ptr<const Callers> callers;  // null while the call is being made
};

// All the ways in which a text may go on.
struct ParserState {
  bool is_dead() const { return items.empty() && !is_complete; }
  uint64_t hash() const;

  std::vector<Item> items;
  bool is_complete = false;
};

// Those that return a state throw UsageError beyond the limits above.
ParserState first_state(const Rule& root);
// The items that take the byte. They make a state once their moves have been followed.
std::vector<Item> take_byte(const ParserState& state, uint8_t byte);
ParserState follow_moves(std::vector<Item> items);
ParserState after_text(ParserState state, std::string_view bytes);

}  // namespace lockstep::grammar
