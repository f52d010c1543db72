#include "text/grammar/rules/json_syntax.h"

#include <memory>

#include "text/bpe/regex.h"
#include "text/grammar/regular/pattern.h"
#include "text/grammar/rules/basic_rules.h"
#include "text/reply/call_reader.h"

namespace lockstep::grammar {
namespace {

SharedDfa texts_without(std::string_view pattern, Budget& budget) {
  const Dfa with = Dfa::of_pattern(parse_pattern(pattern, budget), Dfa::Match::kAnywhere, budget);
  return std::make_shared<const Dfa>(difference(*any_text(), with, budget));
}

}  // namespace

SharedDfa texts_matching(std::string_view pattern, Budget& budget) {
  return std::make_shared<const Dfa>(Dfa::of_pattern(parse_pattern(pattern, budget), Dfa::Match::kWhole, budget));
}

JsonSyntax plain_json(Rules& rules) {
  const auto mark = [&](const char* text, LiteralRule::Padding padding) {
    return rules.make<LiteralRule>(text, padding);
  };
  const Rule* comma = mark(",", LiteralRule::kAround);
  return {.strings = {Spelling::json()},
          .arrays = {mark("[", LiteralRule::kAfter), comma, mark("]", LiteralRule::kBefore),
                     mark("]", LiteralRule::kTight)},
          .objects = {{mark("{", LiteralRule::kAfter), comma, mark("}", LiteralRule::kBefore),
                       mark("}", LiteralRule::kTight), mark(":", LiteralRule::kAround)},
                      {{Spelling::json()}}}};
}

CallSyntax call_syntax(ToolSyntax syntax, Rules& rules, Budget& budget) {
  CallSyntax call{plain_json(rules)};
  if (value_enders(syntax).empty()) return call;
  const std::string ender(value_enders(syntax)[0]);
  const SharedDfa allowed = texts_without(Regex::escape(ender), budget);
  if (syntax == ToolSyntax::kGemma) {
    call.values.strings = {{ender, ender}, allowed};
    call.values.objects.names = {{{}, texts_matching(R"([^\s\x00-\x1f:{}[\](),="'`\u2018-\u201f<]+)", budget)},
                                 call.values.strings};
    call.values.objects.punctuation.before_value = rules.make<LiteralRule>(":", LiteralRule::kAfter);
    return call;
  }
  call.values.strings.allowed = call.values.objects.names[0].allowed = allowed;
  TagSyntax& tags = call.tags.emplace();
  tags.space = rules.make<LiteralRule>("", LiteralRule::kAfter);
  tags.after_json = rules.make<LiteralRule>(ender, LiteralRule::kBefore);
  const SharedDfa names = texts_matching(R"([^<>\x00-\x1f]+)", budget);
  if (syntax == ToolSyntax::kTaggedXml) {
    tags.arguments = {{.open = tags.space, .close = rules.make<LiteralRule>("</function>")},
                      {{{"<parameter=", ">"}, names}}};
    std::string enders = Regex::escape(ender);
    for (const std::string_view follower : kQwenTags.followers) enders += "|(^|\n)" + Regex::escape(follower.substr(1));
    tags.strings = {{.close = "\n" + ender, .is_framed = true}, texts_without(enders, budget)};
    tags.line_break = rules.make<LiteralRule>("\n");
  } else {
    tags.arguments = {{.open = tags.space,
                       .close = rules.make<LiteralRule>("</tool_call>"),
                       .before_value = rules.make<LiteralRule>("<arg_value>", LiteralRule::kBefore)},
                      {{{"<arg_key>", "</arg_key>"}, names}}};
    tags.strings = {{.close = ender}, allowed};
  }
  tags.arguments.punctuation.close_empty = tags.arguments.punctuation.close;
  return call;
}

}  // namespace lockstep::grammar
