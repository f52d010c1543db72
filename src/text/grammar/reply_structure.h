#pragma once

#include "base/json.h"
#include "text/grammar.h"
#include "text/grammar/budget.h"
#include "text/grammar/matcher/rule.h"

namespace lockstep::grammar {

// The answer alone. Not for kToolCall.
const Rule* compile_answer(const GrammarSpec& spec, Rules& rules, Budget& budget);
// The whole reply: its reasoning, and then the answer or calls.
const Rule* compile_reply(const GrammarSpec& spec, const ReplyFormat& format, Rules& rules, Budget& budget);

// The schema of a spec of either JSON kind.
Json schema_of(const GrammarSpec& spec);

}  // namespace lockstep::grammar
