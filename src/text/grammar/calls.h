// The rules for tool calls, each written as its family's template replays it.
#pragma once

#include <string_view>

#include "text/grammar/budget.h"
#include "text/grammar/matcher/rule.h"
#include "text/reply_format.h"

namespace lockstep::grammar {

// One call of `only_tool`, or if that is empty, calls of any of the format's tools.
const Rule* compile_calls(const ReplyFormat& format, std::string_view only_tool, Rules& rules, Budget& budget);

// Free text in which a call must name one of the format's tools, and a strict tool's arguments fit its schema.
// `withholds` says that the prompt lists further tools.
const Rule* compile_call_guard(const ReplyFormat& format, bool withholds, Rules& rules, Budget& budget);

}  // namespace lockstep::grammar
