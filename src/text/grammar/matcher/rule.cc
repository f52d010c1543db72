#include "text/grammar/matcher/rule.h"

#include <algorithm>

namespace lockstep::grammar {

uint64_t Frame::hash() const {
  const auto pair = [](uint32_t high, uint32_t low) { return uint64_t{high} << 32 | low; };
  return mix(mix(reinterpret_cast<uintptr_t>(rule), pair(state, count)) + notes.hash(),
             pair(index, phase << 16 | left << 8 | bits));
}

const CharSet& plain_chars() {
  // U+2028 and U+2029 end a line for a pattern's dot.
  static const CharSet plain = complement({{0, 0x1F}, {'"', '"'}, {'\\', '\\'}, {'<', '<'}, {0x2028, 0x2029}});
  return plain;
}

bool is_plain(char32_t c) {
  return std::any_of(plain_chars().begin(), plain_chars().end(),
                     [c](CharRange range) { return range.first <= c && c <= range.last; });
}

}  // namespace lockstep::grammar
