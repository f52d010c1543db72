#include "text/grammar/schema/reader.h"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <utility>

#include "base/strings.h"
#include "text/grammar/regular/pattern.h"
#include "text/grammar/schema/formats.h"
#include "text/grammar/schema/references.h"

namespace lockstep::grammar {
namespace {

using Kind = Formula::Kind;

constexpr int kMostHostName = 253;
constexpr int kMostNesting = 100;

constexpr std::pair<std::string_view, Types> kTypeNames[] = {
    {"null", kNull},     {"boolean", kTrue | kFalse}, {"number", kNumber}, {"integer", kNumber},
    {"string", kString}, {"array", kArray},           {"object", kObject}};

void expect(bool holds, std::string_view what) {
  if (!holds) fail<UsageError>("must be {}", what);
}

const std::string& text_of(const Json& value) {
  expect(value.is_string(), "a string");
  return value.get_ref<const std::string&>();
}

const Json::array_t& list_of(const Json& value) {
  expect(value.is_array(), "an array");
  return value.get_ref<const Json::array_t&>();
}

const Json::object_t& members_of(const Json& value) {
  expect(value.is_object(), "an object");
  return value.get_ref<const Json::object_t&>();
}

Decimal number_of(const Json& value) {
  expect(value.is_number(), "a number");
  return value.is_number_float() ? Decimal::of(value.get<double>()) : Decimal::parse(value.dump());
}

int count_of(const Json& value) {
  expect(value.is_number() && value >= 0 && number_of(value).is_integer(), "a whole number, 0 or more");
  return static_cast<int>(std::min<double>(value.get<double>(), kUnlimited));
}

class Reader {
 public:
  Reader(const Json& document, Unusable unusable, Budget& budget)
      : unusable_(unusable), budget_(budget), references_(document, budget) {
    schema_.root = subschema(document);
  }

  Schema read() && {
    while (!unread_.empty()) {
      const Json& source = *unread_.back();
      unread_.pop_back();
      schema_.formulas.set_parts(terms_.at(&source), keywords(source));
    }
    for (const Term term : subschemas_) schema_.formulas.possible(term);
    return std::move(schema_);
  }

 private:
  Term add(Formula formula) { return schema_.formulas.add(std::move(formula), budget_); }
  Term all(std::vector<Term> parts) { return parts.size() == 1 ? parts[0] : add({.parts = std::move(parts)}); }
  Term any(std::vector<Term> parts) {
    for (Term& part : parts) part = !part;
    return !all(std::move(parts));
  }
  Term is(Types types) { return add({Kind::kTypes, types}); }
  // The negation alone would also rule out the other types.
  Term opposite(Term term) { return any({!term, !is(schema_.formulas[term].types)}); }
  Term at_least(Types type, int size) { return add({Kind::kSize, type, size}); }
  Term at_most(Types type, int size) { return size == kUnlimited ? kAnything : opposite(at_least(type, size + 1)); }
  Term about_number(Kind kind, const Json& number) {
    return add({.kind = kind, .types = kNumber, .numbers = {number_of(number)}});
  }
  Term about_items(Kind kind, int count, Term part) {
    return add({.kind = kind, .types = kArray, .count = count, .parts = {part}});
  }
  Term about_member(Kind kind, std::string_view name, Term part = kAnything) {
    budget_.spend(8 + name.size() / 4);
    return add({.kind = kind, .types = kObject, .name = schema_.formulas.name_number(name), .parts = {part}});
  }
  Term members(SharedDfa names, Term part) {
    return add({.kind = Kind::kMembers, .types = kObject, .parts = {part}, .dfa = std::move(names)});
  }
  Term text_in(SharedDfa dfa) { return add({.kind = Kind::kText, .types = kString, .dfa = std::move(dfa)}); }
  static SharedDfa share(Dfa dfa) { return std::make_shared<const Dfa>(std::move(dfa)); }

  // Its keywords are read later, so a long chain of references takes no stack.
  Term subschema(const Json& source) {
    if (source.is_boolean()) return source.get<bool>() ? kAnything : kNothing;
    if (!source.is_object()) fail<UsageError>("a schema must be an object or a boolean, not {:.50}", dump_json(source));
    const auto [place, is_new] = terms_.try_emplace(&source);
    if (is_new) {
      subschemas_.push_back(place->second = add({Kind::kSubschema}));
      unread_.push_back(&source);
    }
    return place->second;
  }

  std::vector<Term> subschemas(const Json& list) {
    std::vector<Term> terms;
    for (const Json& source : list_of(list)) terms.push_back(subschema(source));
    return terms;
  }

  std::vector<Term> keywords(const Json& source) {
    std::vector<Term> parts;
    for (const auto& [key, value] : members_of(source)) {
      try {
        for (const auto group : {&Reader::general, &Reader::for_scalars, &Reader::for_arrays, &Reader::for_objects}) {
          const std::optional<Term> part = (this->*group)(source, key, value);
          if (part && *part != kAnything) parts.push_back(*part);
        }
      } catch (const OverBudget&) {
        throw;
      } catch (const UsageError& error) {
        if (unusable_ == Unusable::kRefuse) fail<UsageError>("'{}': {}", key, error.what());
        parts.push_back(add({Kind::kUnknown}));
      }
    }
    // OpenAPI 3.0's way to allow null.
    return json_member(source, "nullable") == true ? std::vector{any({all(std::move(parts)), is(kNull)})} : parts;
  }

  std::optional<Term> general(const Json& source, std::string_view key, const Json& value) {
    if (key == "type") return type(value);
    if (key == "const") return one_of_values({&value});
    if (key == "enum") {
      std::vector<const Json*> values;
      for (const Json& each : list_of(value)) values.push_back(&each);
      return one_of_values(values);
    }
    if (key == "$ref" || key == "$dynamicRef" || key == "$recursiveRef") {
      if (key != "$ref" && !references_.has_one_dynamic_scope())
        fail<UsageError>("cannot be enforced with several dynamic anchors");
      return subschema(references_.resolve(source, text_of(value)));
    }
    if (key == "not") return !subschema(value);
    if (key == "allOf") return all(subschemas(value));
    if (key == "anyOf" || key == "oneOf") {
      if (const std::optional<Term> constants = titled_constants(value)) return constants;
      return key == "anyOf" ? any(subschemas(value)) : add({.kind = Kind::kOne, .parts = subschemas(value)});
    }
    if (key != "if" || !(source.contains("then") || source.contains("else"))) return std::nullopt;
    const auto branch = [&](const char* name) {
      return source.contains(name) ? subschema(source.at(name)) : kAnything;
    };
    return any({all({subschema(value), branch("then")}), all({!subschema(value), branch("else")})});
  }

  Term type(const Json& names) {
    expect(names.is_string() || names.is_array(), "a string or an array");
    Types types = 0;
    bool has_fractions = false;
    for (const Json& name : names) {
      const auto* known = std::find_if(std::begin(kTypeNames), std::end(kTypeNames),
                                       [&](const auto& entry) { return entry.first == text_of(name); });
      if (known == std::end(kTypeNames)) fail<UsageError>("there is no type '{:.50}'", text_of(name));
      types |= known->second;
      has_fractions |= known->first == "number";
    }
    return (types & kNumber) == 0 || has_fractions ? is(types) : all({is(types), add({Kind::kInteger, kNumber})});
  }

  Term one_of_values(const std::vector<const Json*>& values) {
    Types types = 0;
    std::vector<std::string_view> texts;
    std::vector<Decimal> numbers;
    bool has_floats = false;
    std::vector<Term> options;
    for (const Json* value : values) {
      if (value->is_string()) texts.push_back(text_of(*value));
      if (value->is_number()) numbers.push_back(number_of(*value));
      has_floats |= value->is_number_float();
      if (value->is_structured()) options.push_back(equal_to(*value));
      types |= value->is_null() ? kNull : !value->is_boolean() ? 0 : value->get<bool>() ? kTrue : kFalse;
    }
    std::sort(numbers.begin(), numbers.end());
    if (!texts.empty()) options.push_back(all({is(kString), text_in(share(Dfa::of_words(texts, budget_)))}));
    if (!numbers.empty()) {
      // A typed client takes 7e0 for no member of an enum of integers.
      const Term spelling = has_floats ? kAnything : add({Kind::kInteger, kNumber});
      options.push_back(
          all({is(kNumber), spelling, add({.kind = Kind::kAmong, .types = kNumber, .numbers = numbers})}));
    }
    if (types != 0) options.push_back(is(types));
    return any(std::move(options));
  }

  Term equal_to(const Json& container) {
    const Types type = container.is_array() ? kArray : kObject;
    const int size = static_cast<int>(container.size());
    std::vector<Term> parts = {is(type), at_least(type, size), at_most(type, size)};
    int place = 0;
    for (const auto& entry : container.items()) {
      const Term value = one_of_values({&entry.value()});
      parts.push_back(type == kArray ? about_items(Kind::kItem, place++, value)
                                     : about_member(Kind::kProperty, entry.key(), value));
      if (type == kObject) parts.push_back(about_member(Kind::kRequired, entry.key()));
    }
    return all(std::move(parts));
  }

  // An enum whose strings have titles is written as a union of constants, which as such would cost far more.
  std::optional<Term> titled_constants(const Json& branches) {
    std::vector<const Json*> values;
    std::set<std::string_view> texts;
    for (const Json& branch : list_of(branches)) {
      const Json& value = json_member(branch, "const");
      if (!value.is_string() || !texts.insert(text_of(value)).second) return std::nullopt;
      for (const auto& [key, setting] : members_of(branch)) {
        if (!is_listed(key, "const title description") && !(key == "type" && setting == "string")) return std::nullopt;
      }
      values.push_back(&value);
    }
    return one_of_values(values);
  }

  SharedDfa pattern(const std::string& text) {
    if (const auto known = patterns_.find(text); known != patterns_.end()) return known->second;
    try {
      return patterns_[text] = share(Dfa::of_pattern(parse_pattern(text, budget_), Dfa::Match::kAnywhere, budget_));
    } catch (const OverBudget&) {
      throw;
    } catch (const UsageError& error) {
      fail<UsageError>("in /{:.100}/, {}", text, error.what());
    }
  }

  std::optional<Term> for_scalars(const Json& source, std::string_view key, const Json& value) {
    if (key == "minLength") return at_least(kString, count_of(value));
    if (key == "maxLength") return at_most(kString, count_of(value));
    if (key == "pattern") return text_in(pattern(text_of(value)));
    if (key == "format" && value == "regex") return add({Kind::kPattern, kString});
    if (key == "format" && value.is_string() && format_dfa(text_of(value))) {
      return all(
          {text_in(format_dfa(text_of(value))), value == "hostname" ? at_most(kString, kMostHostName) : kAnything});
    }
    if (key == "multipleOf") {
      expect(value.is_number() && value > 0, "a number above 0");
      return about_number(Kind::kMultiple, value);
    }
    // In draft 4 the exclusive keywords are flags on the other two.
    const auto is_exclusive = [&](const char* flag) { return key == flag || json_member(source, flag) == true; };
    if (key == "minimum" || (key == "exclusiveMinimum" && !value.is_boolean())) {
      return about_number(is_exclusive("exclusiveMinimum") ? Kind::kAbove : Kind::kAtLeast, value);
    }
    if (key == "maximum" || (key == "exclusiveMaximum" && !value.is_boolean())) {
      return opposite(about_number(is_exclusive("exclusiveMaximum") ? Kind::kAtLeast : Kind::kAbove, value));
    }
    return std::nullopt;
  }

  // The number of items that have a schema of their own.
  static int tuple_size(const Json& source) {
    const Json& items = json_member(source, "items");
    return static_cast<int>(items.is_array() ? items.size() : json_member(source, "prefixItems").size());
  }

  std::optional<Term> for_arrays(const Json& source, std::string_view key, const Json& value) {
    if (key == "minItems") return at_least(kArray, count_of(value));
    if (key == "maxItems") return at_most(kArray, count_of(value));
    if (key == "uniqueItems") {
      expect(value.is_boolean(), "true or false");
      return value.get<bool>() ? add({Kind::kUnique, kArray}) : kAnything;
    }
    if (key == "prefixItems" || (key == "items" && value.is_array())) {
      std::vector<Term> parts = subschemas(value);
      for (int place = 0; place < std::ssize(parts); ++place)
        parts[place] = about_items(Kind::kItem, place, parts[place]);
      return all(std::move(parts));
    }
    if (key == "items" || (key == "additionalItems" && json_member(source, "items").is_array())) {
      return about_items(Kind::kItems, tuple_size(source), subschema(value));
    }
    if (key == "unevaluatedItems") return unevaluated_items(source, subschema(value));
    if (key != "contains") return std::nullopt;
    const auto holding = [&](int count) { return about_items(Kind::kContains, count, subschema(value)); };
    return all(
        {holding(source.contains("minContains") ? count_of(source.at("minContains")) : 1),
         source.contains("maxContains") ? opposite(holding(count_of(source.at("maxContains")) + 1)) : kAnything});
  }

  // The names to which `properties` and `patternProperties` apply.
  Dfa declared_names(const Json& source) {
    std::vector<std::string_view> names;
    if (source.contains("properties")) {
      for (const auto& entry : members_of(source.at("properties"))) names.push_back(entry.first);
    }
    Dfa declared = Dfa::of_words(names, budget_);
    if (source.contains("patternProperties")) {
      for (const auto& entry : members_of(source.at("patternProperties")))
        declared = either(declared, *pattern(entry.first), budget_);
    }
    return declared;
  }

  Term required(const Json& names) {
    std::vector<Term> parts;
    for (const Json& name : list_of(names)) parts.push_back(about_member(Kind::kRequired, text_of(name)));
    return all(std::move(parts));
  }

  std::optional<Term> for_objects(const Json& source, std::string_view key, const Json& value) {
    if (key == "minProperties") return at_least(kObject, count_of(value));
    if (key == "maxProperties") return at_most(kObject, count_of(value));
    if (key == "required" && !value.is_boolean()) return required(value);
    if (key == "propertyNames") return add({.kind = Kind::kNames, .types = kObject, .parts = {subschema(value)}});
    if (key == "unevaluatedProperties") return unevaluated_properties(source, subschema(value));
    if (key == "additionalProperties") {
      return members(share(difference(*any_text(), declared_names(source), budget_)), subschema(value));
    }
    if (!is_listed(key, "properties patternProperties dependencies dependentRequired dependentSchemas"))
      return std::nullopt;
    std::vector<Term> parts;
    if (key == "properties") parts.push_back(add({Kind::kListed, kObject}));
    for (const auto& [name, member] : members_of(value)) {
      if (key == "properties") {
        parts.push_back(about_member(Kind::kProperty, name, subschema(member)));
        // Draft 3's flag, which many tools still write.
        if (json_member(member, "required") == true) parts.push_back(about_member(Kind::kRequired, name));
      } else if (key == "patternProperties") {
        parts.push_back(members(pattern(name), subschema(member)));
      } else {
        const Term present = about_member(Kind::kRequired, name);
        parts.push_back(
            any({opposite(present), all({present, member.is_array() ? required(member) : subschema(member)})}));
      }
    }
    return all(std::move(parts));
  }

  // `source` and the subschemas that apply to the same value, each with the condition under which it does.
  using Applied = std::vector<std::pair<const Json*, Term>>;
  void collect_applied(const Json& source, Term condition, Applied& applied, int depth = 0) {
    if (!source.is_object()) return;
    if (depth > kMostNesting) fail<UsageError>("its references nest too deeply");
    budget_.spend(16 + source.size());
    applied.emplace_back(&source, condition);
    const auto visit = [&](const Json& inner, Term further) {
      collect_applied(inner, further == kAnything ? condition : all({condition, further}), applied, depth + 1);
    };
    for (const auto& [key, value] : members_of(source)) {
      if (is_listed(key, "$ref $dynamicRef $recursiveRef"))
        visit(references_.resolve(source, text_of(value)), kAnything);
      if (is_listed(key, "allOf anyOf oneOf")) {
        for (const Json& branch : list_of(value)) visit(branch, key == "allOf" ? kAnything : subschema(branch));
      }
      if (is_listed(key, "if then else") && source.contains("if")) {
        visit(value, key == "else" ? !subschema(source.at("if")) : subschema(source.at("if")));
      }
      if (key == "dependentSchemas") {
        for (const auto& [name, inner] : members_of(value)) visit(inner, about_member(Kind::kRequired, name));
      }
    }
  }

  // Divides the names by the subschemas that would evaluate them. In each part, one of those applies or `rest` does.
  Term unevaluated_properties(const Json& source, Term rest) {
    Applied applied;
    collect_applied(source, kAnything, applied);
    std::vector<std::pair<Dfa, std::vector<Term>>> groups = {{*any_text(), {}}};
    for (const auto& [inner, condition] : applied) {
      const bool takes_all =
          inner->contains("additionalProperties") || (inner != &source && inner->contains("unevaluatedProperties"));
      const Dfa names = takes_all ? *any_text() : declared_names(*inner);
      for (size_t i = groups.size(); i-- > 0;) {
        Dfa inside = intersection(groups[i].first, names, budget_);
        groups[i].first = difference(groups[i].first, names, budget_);
        if (inside.empty() || condition == kAnything) continue;
        groups.emplace_back(std::move(inside), groups[i].second).second.push_back(condition);
      }
    }
    std::vector<Term> parts;
    for (auto& [names, excuses] : groups) {
      if (names.empty()) continue;
      excuses.push_back(members(share(std::move(names)), rest));
      parts.push_back(any(std::move(excuses)));
    }
    return all(std::move(parts));
  }

  // It holds if, for some subschema that applies, `rest` covers the items which that one leaves.
  Term unevaluated_items(const Json& source, Term rest) {
    Applied applied;
    collect_applied(source, kAnything, applied);
    for (const auto& [inner, condition] : applied) {
      if (!inner->contains("contains")) continue;
      if (condition != kAnything) fail<UsageError>("cannot be enforced beside a 'contains' that may not apply");
      rest = any({rest, subschema(inner->at("contains"))});
    }
    std::vector<Term> options;
    for (const auto& [inner, condition] : applied) {
      const char* closer = json_member(*inner, "items").is_array() ? "additionalItems" : "items";
      const bool takes_all = inner->contains(closer) || (inner != &source && inner->contains("unevaluatedItems"));
      options.push_back(all({condition, takes_all ? kAnything : about_items(Kind::kItems, tuple_size(*inner), rest)}));
    }
    return any(std::move(options));
  }

  Unusable unusable_;
  Budget& budget_;
  References references_;
  Schema schema_;
  std::map<const Json*, Term> terms_;
  std::vector<Term> subschemas_;  // in the order of their making, which addresses would not give
  std::vector<const Json*> unread_;
  std::map<std::string, SharedDfa> patterns_;
};

}  // namespace

Schema read_schema(const Json& document, Unusable unusable, Budget& budget) {
  return Reader(document, unusable, budget).read();
}

}  // namespace lockstep::grammar
