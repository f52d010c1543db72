#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "text/grammar.h"
#include "text/reply_parser.h"
#include "text/tokenizer.h"

namespace lockstep {

// Bytes, a few longer pieces that straddle the parts of a reply, and the markers of ChatML and of each call syntax.
const Tokenizer& test_tokenizer();

// `tools` is JSON text: an object from each tool's name to its schema.
ReplyFormat format_with_tools(ToolSyntax syntax, std::string_view tools);
// As after a prompt that ends inside <think>.
ReplyFormat in_open_reasoning(ReplyFormat format);

// A reply's events, joined.
struct Reply {
  std::string reasoning;
  std::string content;
  std::vector<std::string> calls;  // The name, then the arguments, then "..." if the call never ended.

  void add(const std::vector<ReplyEvent>& events);
  bool operator==(const Reply&) const = default;
};
void PrintTo(const Reply& reply, std::ostream* out);

// Also expects the same result from pieces of other sizes.
Reply parse_reply(const ReplyFormat& format, std::string_view text, const std::vector<std::string>& stops = {},
                  bool cut_off = false, const ReplyRules& rules = {});

// Whether `text` is a whole reply. Also expects each mask to agree with what is then accepted.
bool allows(const Grammar& grammar, std::string_view text);
std::vector<TokenId> allowed_tokens(TokenConstraint& constraint);

// Empty if `action` throws no UsageError.
template <class Action>
std::string refusal_of(const Action& action) {
  try {
    action();
    return "";
  } catch (const UsageError& error) {
    return error.what();
  }
}

}  // namespace lockstep
