// The ways to write JSON values: JSON itself, and the syntaxes in which model families write a call's arguments.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "text/grammar/rules/array_rule.h"
#include "text/grammar/rules/text_rule.h"
#include "text/reply_format.h"

namespace lockstep::grammar {

struct TextSyntax {
  Spelling spelling;
  SharedDfa allowed = any_text();  // the texts that can be written so
};

struct ObjectSyntax {
  Punctuation punctuation;
  std::vector<TextSyntax> names;
};

struct JsonSyntax {
  TextSyntax strings;
  Punctuation arrays;
  ObjectSyntax objects;
};

// Arguments between tags, whose strings are bare text and whose other values are JSON.
struct TagSyntax {
  ObjectSyntax arguments;
  TextSyntax strings;
  const Rule* space = nullptr;
  const Rule* after_json = nullptr;
  const Rule* line_break =
      nullptr;  // If there is one, it may stand for a closing tag where the next tag follows at once.
};

struct CallSyntax {
  JsonSyntax values;
  std::optional<TagSyntax> tags;
};

JsonSyntax plain_json(Rules& rules);
// With tags, the arguments end with the tag that follows the last of them.
CallSyntax call_syntax(ToolSyntax syntax, Rules& rules, Budget& budget);

// For patterns of our own, which must match the whole text.
SharedDfa texts_matching(std::string_view pattern, Budget& budget);

}  // namespace lockstep::grammar
