#pragma once

#include <compare>
#include <string_view>
#include <vector>

namespace lockstep::grammar {

inline constexpr char32_t kLastChar = 0x10FFFF;

struct CharRange {
  char32_t first = 0;
  char32_t last = 0;
  auto operator<=>(const CharRange&) const = default;
};

// Code points. The functions below return their ranges sorted and apart.
using CharSet = std::vector<CharRange>;

// Every Unicode scalar value: UTF-8 cannot hold a surrogate.
const CharSet& all_chars();
// Also drops surrogates.
CharSet normalized(CharSet set);
CharSet complement(const CharSet& set);
CharSet with_other_cases(CharSet set);
// What \p{name} matches. Throws UsageError for an unknown name.
CharSet unicode_property(std::string_view name);

}  // namespace lockstep::grammar
