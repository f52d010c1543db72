// The rules for tool calls, each written as its family's template replays it.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "text/grammar/budget.h"
#include "text/grammar/matcher/rule.h"
#include "text/reply_format.h"

namespace lockstep::grammar {

struct NamedArguments {
  std::string name;
  const Rule* arguments;
};

// Those of `only_tool`, or if that is empty, of all tools. Where `loose` is given, it serves the tools that are not
// strict.
std::vector<NamedArguments> compile_tools(const ReplyFormat& format, std::string_view only_tool, const Rule* loose,
                                          Rules& rules, Budget& budget);

// One call of `only_tool`, or if that is empty, calls of any of the format's tools.
const Rule* compile_calls(const ReplyFormat& format, std::string_view only_tool, Rules& rules, Budget& budget);

// Free text in which a call must name one of the format's tools, and a strict tool's arguments fit its schema.
// `withholds` says that the prompt lists further tools.
const Rule* compile_call_guard(const ReplyFormat& format, bool withholds, Rules& rules, Budget& budget);

}  // namespace lockstep::grammar
