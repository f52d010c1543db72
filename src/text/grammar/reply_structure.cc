#include "text/grammar/reply_structure.h"

#include <memory>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>
#include <vector>

#include "text/grammar/calls.h"
#include "text/grammar/channels.h"
#include "text/grammar/matcher/parser.h"
#include "text/grammar/regular/pattern.h"
#include "text/grammar/rules/basic_rules.h"
#include "text/grammar/rules/ebnf.h"
#include "text/grammar/rules/json_rules.h"

namespace lockstep::grammar {
namespace {

using Kind = GrammarSpec::Kind;

Dfa texts_of(const GrammarSpec& spec, Budget& budget) {
  if (spec.kind == Kind::kRegex) return Dfa::of_pattern(parse_pattern(spec.text, budget), Dfa::Match::kWhole, budget);
  return Dfa::of_words(std::vector<std::string_view>(spec.choices.begin(), spec.choices.end()), budget);
}

class ReplyRules {
 public:
  ReplyRules(const ReplyFormat& format, Rules& rules) : format_(format), rules_(rules) {}

  // Before JSON and calls, the parser drops any whitespace. Otherwise every byte but the usual ones is the answer's.
  void add_body(const Rule* body, bool is_exact) {
    const Rule* space = literal(format_.drops_leading_space ? " " : "");
    // The parser would take an answer's own leading space for the one that it drops.
    const bool needs_space = is_exact && !after_text(first_state(*body), " ").is_dead();
    unreasoned_->add(sequence({needs_space ? space : optional(space), body}));
    const Rule* usual = literal(format_.after_reasoning);
    reasoned_->add(sequence({is_exact ? usual : choice({usual, literal(""), literal("\n"), literal("\n\n")}), body}));
  }

  const Rule* whole() {
    if (format_.reasoning_close.empty()) return unreasoned_;
    const Rule* thought =
        rules_.make<FreeTextRule>(std::vector<FreeTextRule::Marker>{{format_.reasoning_close, reasoned_}}, false);
    if (format_.starts_in_reasoning) return thought;
    return choice({unreasoned_, sequence({optional(literal(format_.drops_leading_space ? " " : "")),
                                          optional(literal("\n")), literal(format_.reasoning_open), thought})});
  }

 private:
  const Rule* literal(std::string text) { return rules_.make<LiteralRule>(std::move(text)); }
  const Rule* sequence(std::vector<const Rule*> parts) { return rules_.make<SequenceRule>(std::move(parts)); }
  const Rule* choice(std::vector<const Rule*> options) { return rules_.make<ChoiceRule>(std::move(options)); }
  const Rule* optional(const Rule* rule) { return choice({literal(""), rule}); }

  const ReplyFormat& format_;
  Rules& rules_;
  ChoiceRule* unreasoned_ = rules_.make<ChoiceRule>();
  ChoiceRule* reasoned_ = rules_.make<ChoiceRule>();
};

}  // namespace

Json schema_of(const GrammarSpec& spec) {
  return spec.kind == Kind::kJsonObject ? Json{{"type", "object"}} : parse_json(spec.text, "JSON");
}

const Rule* compile_answer(const GrammarSpec& spec, Rules& rules, Budget& budget) {
  if (spec.is_json()) return compile_json(schema_of(spec), spec.is_strict, rules, budget);
  if (spec.kind == Kind::kEbnf) return compile_ebnf(spec.text, rules, budget);
  const StringShape texts{.dfa = std::make_shared<const Dfa>(texts_of(spec, budget))};
  if (texts.dfa->empty()) fail<UsageError>("no text fits it");
  return rules.make<TextRule>(std::make_shared<const TextLanguage>(texts, budget), Spelling());
}

const Rule* compile_reply(const GrammarSpec& spec, const ReplyFormat& format, Rules& rules, Budget& budget) {
  const Rule* answer = spec.kind != Kind::kToolCall ? compile_answer(spec, rules, budget) : nullptr;
  // A prefill may start with whitespace, as a file's text does.
  if (spec.is_json() && !format.prefill.empty()) {
    answer =
        rules.make<SequenceRule>(std::vector<const Rule*>{rules.make<LiteralRule>("", LiteralRule::kAfter), answer});
  }
  if (format.has_channels) return compile_channels(answer, format, spec.tool_name, rules, budget);
  ReplyRules reply(format, rules);
  if (answer != nullptr) reply.add_body(answer, !spec.is_json());
  if (spec.kind == Kind::kToolCall || format.tool_syntax != ToolSyntax::kNone) {
    reply.add_body(compile_calls(format, spec.tool_name, rules, budget), false);
  }
  return reply.whole();
}

}  // namespace lockstep::grammar
