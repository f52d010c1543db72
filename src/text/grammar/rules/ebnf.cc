// Each production becomes a DFA over characters and productions.
#include "text/grammar/rules/ebnf.h"

#include <algorithm>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "text/grammar/rules/basic_rules.h"
#include "text/grammar/rules/ebnf_parser.h"
#include "text/grammar/rules/text_rule.h"

namespace lockstep::grammar {
namespace {

using Kind = Pattern::Kind;

// A small production that calls no other is written out where it is used. A string made of a rule for one character
// is then a loop in one DFA, whose masks are fast.
constexpr int64_t kMostInlined = 100;

class ProductionRule final : public TextRule {
 public:
  ProductionRule(SharedLanguage language, std::shared_ptr<const std::vector<ChoiceRule*>> productions)
      : TextRule(std::move(language), {}), productions_(std::move(productions)) {}

  void expand(const Frame& frame, Moves& moves) const override {
    TextRule::expand(frame, moves);
    if (frame.phase != kBetweenChars) return;
    for (const Dfa::Edge& edge : dfa().edges_from(frame.state, kFirstProduction)) {
      for (char32_t symbol = edge.first; symbol <= edge.last; ++symbol) {
        const Frame callee{(*productions_)[symbol - kFirstProduction]};
        // A call at the end needs no return, so right recursion does not nest.
        dfa().edges(edge.target).empty()
            ? moves.go(callee)
            : moves.call(callee, {.rule = this, .state = edge.target, .phase = kBetweenChars});
      }
    }
  }

 private:
  std::shared_ptr<const std::vector<ChoiceRule*>> productions_;
};

std::optional<size_t> production_of(const Pattern& pattern) {
  if (pattern.chars.empty() || pattern.chars[0].first < kFirstProduction) return std::nullopt;
  return pattern.chars[0].first - kFirstProduction;
}

class Compiler {
 public:
  Compiler(std::vector<Production> productions, Budget& budget)
      : productions_(std::move(productions)),
        budget_(budget),
        has_text_(productions_.size()),
        is_small_(productions_.size()) {}

  const Rule* compile(Rules& rules) {
    // Rules mostly use those that are named after them, so going backwards takes few rounds.
    for (bool changed = true; std::exchange(changed, false);) {
      for (size_t place = productions_.size(); place-- > 0;) {
        if (!has_text_[place] && has_text(productions_[place].body)) has_text_[place] = changed = true;
      }
    }
    if (!has_text_[0]) fail<UsageError>("no text fits the rule 'root'");
    for (size_t place = productions_.size(); place-- > 0;)
      is_small_[place] = simplify(productions_[place].body) <= kMostInlined;

    const auto entries = std::make_shared<std::vector<ChoiceRule*>>();
    for (size_t place = 0; place < productions_.size(); ++place) entries->push_back(rules.make<ChoiceRule>());
    for (size_t place = 0; place < productions_.size(); ++place) {
      simplify(productions_[place].body);
      (*entries)[place]->add(rules.make<ProductionRule>(language_of(productions_[place]), entries));
    }
    return entries->front();
  }

 private:
  bool has_text(const Pattern& pattern) {
    budget_.spend(1);
    const auto part_has_text = [this](const Pattern& part) { return has_text(part); };
    if (const auto production = production_of(pattern)) return has_text_[*production];
    if (pattern.kind == Kind::kChars) return !pattern.chars.empty();
    if (pattern.kind == Kind::kChoice) return std::any_of(pattern.parts.begin(), pattern.parts.end(), part_has_text);
    return (pattern.kind == Kind::kRepeat && pattern.least == 0) ||
           std::all_of(pattern.parts.begin(), pattern.parts.end(), part_has_text);
  }

  // Drops the calls that could never end, and writes out the small ones. Returns the size, up to kUnlimited.
  int64_t simplify(Pattern& pattern) {
    budget_.spend(16 + pattern.chars.size());
    if (const auto production = production_of(pattern)) {
      if (has_text_[*production] && !is_small_[*production]) return kUnlimited;
      pattern = has_text_[*production] ? productions_[*production].body : Pattern::of_chars({});
    }
    int64_t size = 1;
    for (Pattern& part : pattern.parts) size += simplify(part);
    return std::min<int64_t>(std::min<int64_t>(size, kUnlimited) * std::max({pattern.least, pattern.most, 1}),
                             kUnlimited);
  }

  SharedLanguage language_of(const Production& production) {
    try {
      const auto dfa = std::make_shared<const Dfa>(Dfa::of_pattern(production.body, Dfa::Match::kWhole, budget_));
      return std::make_shared<const TextLanguage>(StringShape{.dfa = dfa}, budget_);
    } catch (const UsageError& error) {
      fail<UsageError>("in the rule '{:.100}', {}", production.name, error.what());
    }
  }

  std::vector<Production> productions_;
  Budget& budget_;
  std::vector<bool> has_text_;
  std::vector<bool> is_small_;
};

}  // namespace

const Rule* compile_ebnf(std::string_view text, Rules& rules, Budget& budget) {
  return Compiler(parse_ebnf(text, budget), budget).compile(rules);
}

}  // namespace lockstep::grammar
