#include "text/grammar/rules/json_rules.h"

#include <algorithm>
#include <functional>
#include <map>
#include <memory>
#include <nlohmann/json.hpp>
#include <utility>

#include "text/grammar/rules/basic_rules.h"
#include "text/grammar/rules/number_rule.h"
#include "text/grammar/rules/object_rule.h"
#include "text/grammar/schema/value_graph.h"
#include "text/reply/typed_value.h"

namespace lockstep::grammar {
namespace {

using Member = ObjectLayout<Term>::Member;

// The texts that a reply's parser might read as JSON of these types, and so not as a string.
std::string pattern_of_non_strings(const SchemaTypes& types) {
  const bool any = types.is_unspecified();
  std::string forms = "[]";
  if (any || types.number)
    forms += any || types.fraction ? R"(|-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?)"
                                   : R"(|-?(0|[1-9]\d*)(\.0+|(\.\d+)?[eE][+-]?\d+)?)";
  if (any || types.boolean) forms += "|true|false";
  if (any || types.null) forms += "|null";
  if (any || types.object) forms += R"(|\{\s*("[^]*)?\})";
  if (any || types.array) forms += R"(|\[\s*([-\d"[{tfn][^]*)?\])";
  return R"([ \t\r\n]*()" + forms + R"()[ \t\r\n]*)";
}

ObjectLayout<Term> closed(ObjectLayout<Term> layout) {
  const auto properties = std::count_if(layout.members.begin(), layout.members.end(),
                                        [](const Member& each) { return each.is_property && !each.options.empty(); });
  if (layout.only_lists && properties >= layout.sizes.least) layout.other_names = {};
  return layout;
}

class Builder {
 public:
  Builder(const Json& document, Unusable unusable, JsonSyntax syntax, Rules& rules, Budget& budget)
      : document_(document),
        schema_(read_schema(document, unusable, budget)),
        root_(schema_.formulas.simplified(schema_.root)),
        graph_(schema_.formulas, root_, budget),
        syntax_(std::move(syntax)),
        rules_(rules),
        budget_(budget) {}

  const Rule* whole_value(bool closes_lists) {
    closes_lists_ = closes_lists;
    if (graph_[root_].empty()) fail<UsageError>("no value meets it");
    return completed(value(root_));
  }

  const Rule* arguments(const std::optional<TagSyntax>& tags) {
    if (graph_[root_].objects.empty()) fail<UsageError>("no object meets it");
    const ParameterTypes parameters(document_);
    auto* choice = rules_.make<ChoiceRule>();
    for (const ObjectLayout<Term>& open : graph_[root_].objects) {
      const ObjectLayout<Term> layout = closed(open);
      choice->add(object(layout, tags ? tags->arguments : syntax_.objects, [&](const Member& member, Term term) {
        return tags ? tagged_value(term, member.is_property ? parameters.of(member.name) : types_of(term), *tags)
                    : value(term);
      }));
    }
    return completed(choice);
  }

 private:
  // The rule is filled in by `completed`, so that recursion takes no stack.
  const Rule* value(Term term, Types types = kAllTypes) {
    ChoiceRule*& rule = values_[{term, types}];
    if (rule == nullptr) {
      rule = rules_.make<ChoiceRule>();
      unfilled_.emplace_back(term, types);
    }
    return rule;
  }

  const Rule* completed(const Rule* rule) {
    while (!unfilled_.empty()) {
      const auto [term, types] = unfilled_.back();
      unfilled_.pop_back();
      fill(*values_.at({term, types}), graph_[term], types);
    }
    return rule;
  }

  void fill(ChoiceRule& choice, const Values& values, Types types) {
    for (const auto& [type, word] : {std::pair(kNull, "null"), std::pair(kTrue, "true"), std::pair(kFalse, "false")}) {
      if ((values.keywords & type) != 0) choice.add(rules_.make<LiteralRule>(word));
    }
    for (const NumberSet& set : values.numbers) {
      budget_.spend(100 + 16 * set.size());
      choice.add(rules_.make<NumberRule>(set));
    }
    for (const StringShape& shape : values.strings) {
      if ((types & kString) != 0) choice.add(text(shape, syntax_.strings));
    }
    for (const ArrayLayout<Term>& layout : values.arrays) choice.add(array(layout));
    for (const ObjectLayout<Term>& layout : values.objects) {
      choice.add(object(closes_lists_ ? closed(layout) : layout, syntax_.objects,
                        [this](const Member&, Term term) { return value(term); }));
    }
  }

  SharedDfa within(const SharedDfa& dfa, const SharedDfa& allowed) {
    if (allowed == any_text() || dfa == any_text()) return dfa == any_text() ? allowed : dfa;
    SharedDfa& known = intersections_[{dfa, allowed}];
    if (!known) known = std::make_shared<const Dfa>(intersection(*dfa, *allowed, budget_));
    return known;
  }

  const Rule* text(const StringShape& shape, const TextSyntax& syntax) {
    budget_.spend(32);
    return rules_.make<TextRule>(graph_.language({shape.sizes, within(shape.dfa, syntax.allowed)}), syntax.spelling);
  }

  const Rule* array(const ArrayLayout<Term>& layout) {
    ArrayLayout<const Rule*> built{.sizes = layout.sizes, .tallies = layout.tallies, .unique = layout.unique};
    for (const auto& options : layout.places) {
      built.places.emplace_back();
      for (const auto& [bits, term] : options) built.places.back().push_back({bits, value(term)});
    }
    return rules_.make<ArrayRule>(std::move(built), syntax_.arrays);
  }

  const Rule* object(const ObjectLayout<Term>& layout, const ObjectSyntax& syntax,
                     const std::function<const Rule*(const Member&, Term)>& value_of) {
    ObjectLayout<const Rule*> built{.sizes = layout.sizes, .needed_bits = layout.needed_bits};
    for (const Member& member : layout.members) {
      if (!member.is_property && layout.other_names.empty()) break;
      built.members.push_back({member.is_property, member.required, member.name});
      for (const auto& [bits, term] : member.options)
        built.members.back().options.push_back({bits, value_of(member, term)});
    }
    const auto names_in = [&](Dfa dfa) {
      const StringShape shape{.dfa = std::make_shared<const Dfa>(std::move(dfa))};
      auto* choice = rules_.make<ChoiceRule>();
      for (const TextSyntax& each : syntax.names) choice->add(text(shape, each));
      return choice;
    };
    ObjectRule::Names names;
    names.all = names.properties = names_in(layout.property_names);
    if (!layout.other_names.empty())
      names.all = names_in(combine(layout.property_names, layout.other_names, std::plus(), budget_));
    if (layout.sizes.most != kUnlimited) {
      names.required = names_in(layout.property_names.relabelled(
          [&](int label) { return layout.members[label - 1].required ? label : 0; }, budget_));
    }
    return rules_.make<ObjectRule>(std::move(built), names, syntax.punctuation);
  }

  SchemaTypes types_of(Term term) const {
    const Values& values = graph_[term];
    return {.string = true,
            .number = !values.numbers.empty(),
            .fraction = !values.numbers.empty(),
            .boolean = (values.keywords & (kTrue | kFalse)) != 0,
            .null = (values.keywords & kNull) != 0,
            .object = !values.objects.empty(),
            .array = !values.arrays.empty()};
  }

  // The bare texts that the parser reads as strings.
  SharedDfa read_as_strings(const SchemaTypes& types, const SharedDfa& allowed) {
    SharedDfa& plain = plain_strings_[pattern_of_non_strings(types)];
    if (!plain)
      plain = std::make_shared<const Dfa>(
          difference(*allowed, *texts_matching(pattern_of_non_strings(types), budget_), budget_));
    std::vector<std::string_view> listed = types.choices;
    std::erase_if(listed, [&](std::string_view each) { return plain->matches(each) || !allowed->matches(each); });
    return listed.empty() ? plain
                          : std::make_shared<const Dfa>(either(*plain, Dfa::of_words(listed, budget_), budget_));
  }

  const Rule* tagged_value(Term term, const SchemaTypes& types, const TagSyntax& tags) {
    const Values& values = graph_[term];
    auto* closed = rules_.make<ChoiceRule>();
    auto* whole = rules_.make<ChoiceRule>();
    whole->add(rules_.make<SequenceRule>(std::vector<const Rule*>{closed, tags.space}));
    for (const StringShape& shape : values.strings) {
      const SharedDfa allowed = term == kAnything ? tags.strings.allowed : read_as_strings(types, tags.strings.allowed);
      closed->add(text(shape, {tags.strings.spelling, allowed}));
      if (tags.line_break != nullptr) whole->add(text(shape, {{.close = "\n", .is_framed = true}, allowed}));
    }
    if (values.keywords != 0 || !values.numbers.empty() || !values.arrays.empty() || !values.objects.empty()) {
      const Rule* json = value(term, kAllTypes & ~kString);
      closed->add(rules_.make<SequenceRule>(std::vector{tags.space, json, tags.after_json}));
      if (tags.line_break != nullptr)
        whole->add(rules_.make<SequenceRule>(std::vector{tags.space, json, tags.line_break}));
    }
    return whole;
  }

  const Json& document_;
  Schema schema_;
  Term root_;
  ValueGraph graph_;
  JsonSyntax syntax_;
  Rules& rules_;
  Budget& budget_;
  bool closes_lists_ = false;
  std::map<std::pair<Term, Types>, ChoiceRule*> values_;
  std::vector<std::pair<Term, Types>> unfilled_;
  std::map<std::pair<SharedDfa, SharedDfa>, SharedDfa> intersections_;
  std::map<std::string, SharedDfa> plain_strings_;
};

}  // namespace

const Rule* compile_json(const Json& schema, bool closes_lists, Rules& rules, Budget& budget) {
  return Builder(schema, Unusable::kRefuse, plain_json(rules), rules, budget).whole_value(closes_lists);
}

const Rule* compile_arguments(const Json& schema, Unusable unusable, const CallSyntax& syntax, Rules& rules,
                              Budget& budget) {
  return Builder(schema, unusable, syntax.values, rules, budget).arguments(syntax.tags);
}

}  // namespace lockstep::grammar
