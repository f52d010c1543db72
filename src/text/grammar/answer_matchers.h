#pragma once

#include "text/grammar.h"
#include "text/grammar/budget.h"

namespace lockstep::grammar {

// JSON is checked against its schema's formulas, which sees all that a grammar leaves out, and takes any order.
TextMatcherMaker compile_answer_matcher(const GrammarSpec& spec, Budget& budget);

}  // namespace lockstep::grammar
