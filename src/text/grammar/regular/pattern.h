#pragma once

#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

#include "text/grammar/budget.h"
#include "text/grammar/regular/char_set.h"

namespace lockstep::grammar {

// The syntax tree of a regular expression.
struct Pattern {
  enum class Kind : uint8_t { kSequence, kChoice, kChars, kRepeat, kStart, kLookAhead, kLookBehind };
  static constexpr int kUnbounded = -1;
  static constexpr int kMaxNesting = 100;

  static Pattern of_chars(CharSet chars) { return {.kind = Kind::kChars, .chars = std::move(chars)}; }
  static Pattern around(Kind kind, Pattern part, bool negated = false);
  static Pattern repeat(Pattern part, int least, int most);

  Kind kind = Kind::kSequence;
  std::vector<Pattern> parts;
  CharSet chars;
  int least = 0;
  int most = 0;
  bool negated = false;
};

// Reads ECMA-262's syntax by code points, as its flag `u` does. It also takes the spellings of Python and Rust that
// mean nothing else there, such as (?P<name>), (?i) and \A. Throws UsageError, also for a back-reference.
Pattern parse_pattern(std::string_view text, Budget& budget);

// If `text` starts with *, +, ? or {least,most}, removes that and repeats `pattern` so.
bool take_quantifier(std::string_view& text, Pattern& pattern);

}  // namespace lockstep::grammar
