#pragma once

#include <string_view>

#include "text/grammar/budget.h"
#include "text/grammar/matcher/rule.h"

namespace lockstep::grammar {

// A grammar in the EBNF of llama.cpp and vLLM, which starts at the rule `root`. Throws UsageError, with the line.
const Rule* compile_ebnf(std::string_view text, Rules& rules, Budget& budget);

}  // namespace lockstep::grammar
