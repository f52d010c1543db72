// The rules for a reply in Harmony: at most one message of reasoning, and then the answer or one call.
#pragma once

#include <string_view>

#include "text/grammar/budget.h"
#include "text/grammar/matcher/rule.h"
#include "text/reply_format.h"

namespace lockstep::grammar {

// Without `answer` the reply must be a call: of `only_tool`, or if that is empty, of any.
const Rule* compile_channels(const Rule* answer, const ReplyFormat& format, std::string_view only_tool, Rules& rules,
                             Budget& budget);

// The same with free text for the answer and the arguments of tools that are not strict. A remark may come first.
const Rule* compile_channel_guard(const ReplyFormat& format, Rules& rules, Budget& budget);

}  // namespace lockstep::grammar
