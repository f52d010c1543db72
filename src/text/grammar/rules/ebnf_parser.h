#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "text/grammar/regular/pattern.h"

namespace lockstep::grammar {

// In a production's pattern, this character plus n stands for production n. No UTF-8 prefix reaches so far.
inline constexpr char32_t kFirstProduction = 0x200000;

struct Production {
  std::string name;
  Pattern body;
};

// The first is `root`. Throws UsageError, with the line.
std::vector<Production> parse_ebnf(std::string_view text, Budget& budget);

}  // namespace lockstep::grammar
