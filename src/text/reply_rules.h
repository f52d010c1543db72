#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>

#include "text/text_matcher.h"

namespace lockstep {

// What a grammar holds a reply to, as far as that changes how it is read. The default is a free reply.
struct ReplyRules {
  // What follows the reasoning. In place of an answer there may be calls, if the reply's format has tools.
  enum class Form : uint8_t { kFree, kCalls, kAnyJsonObject, kJson, kText };

  Form form = Form::kFree;
  // Checks the answer, and tells it from a call. It may be empty where the grammar's masks leave no doubt.
  TextMatcherMaker match_answer;
  // For the arguments of each strict tool, as JSON.
  std::map<std::string, TextMatcherMaker, std::less<>> match_arguments;

  bool has_answer() const { return form != Form::kFree && form != Form::kCalls; }
};

}  // namespace lockstep
