#include "text/reply/parameter_types.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <nlohmann/json.hpp>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <unordered_set>

#include "text/reply/schema_links.h"

namespace lockstep {
namespace {

// Of references and combinations inside each other. Beyond it a schema says nothing.
constexpr int kMaxDepth = 200;
// Names are matched on a thread that other replies share, so the work is bounded. Beyond these, a pattern may match.
constexpr size_t kMaxPatterns = 64;
constexpr size_t kMaxMatchedBytes = 256;
constexpr uint32_t kMaxMatchSteps = 2000;

using TypeSet = unsigned;
constexpr TypeSet kListedString = 1;
constexpr TypeSet kOtherString = 2;
constexpr TypeSet kInteger = 4;
constexpr TypeSet kFraction = 8;
constexpr TypeSet kBoolean = 16;
constexpr TypeSet kNull = 32;
constexpr TypeSet kObject = 64;
constexpr TypeSet kArray = 128;
constexpr TypeSet kAnyType = 255;

TypeSet types_named(std::string_view name) {
  constexpr std::pair<std::string_view, TypeSet> kNames[] = {{"string", kListedString | kOtherString},
                                                             {"integer", kInteger},
                                                             {"number", kInteger | kFraction},
                                                             {"boolean", kBoolean},
                                                             {"null", kNull},
                                                             {"object", kObject},
                                                             {"array", kArray}};
  for (const auto& [known, types] : kNames) {
    if (name == known) return types;
  }
  return kAnyType;
}

TypeSet type_of(const Json& value) {
  if (value.is_string()) return kListedString;
  if (!value.is_number()) return types_named(value.type_name());
  return value.get<double>() == std::trunc(value.get<double>()) ? kInteger : kFraction;
}

std::span<const Json> items_of(const Json& schema, std::string_view keyword) {
  const Json& list = json_member(schema, keyword);
  return list.is_array() ? std::span(list.get_ref<const Json::array_t&>()) : std::span<const Json>();
}

// The values of `const` or `enum`.
std::span<const Json> listed_values(const Json& schema) {
  return schema.contains("const") ? std::span(&json_member(schema, "const"), 1) : items_of(schema, "enum");
}

class NamePattern {
 public:
  explicit NamePattern(std::string_view text) {
    int error = 0;
    PCRE2_SIZE offset = 0;
    constexpr uint32_t kEcmaScript = PCRE2_UTF | PCRE2_ALT_BSUX | PCRE2_DOLLAR_ENDONLY | PCRE2_ALLOW_EMPTY_CLASS;
    const std::string limited = "(*LIMIT_MATCH=" + std::to_string(kMaxMatchSteps) + ")" + std::string(text);
    code_.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(limited.data()), limited.size(), kEcmaScript, &error,
                              &offset, nullptr),
                pcre2_code_free);
  }

  // Nothing if that is not known.
  std::optional<bool> matches(std::string_view name) const {
    if (!code_ || name.size() > kMaxMatchedBytes) return std::nullopt;
    const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> data(pcre2_match_data_create(1, nullptr),
                                                                                   pcre2_match_data_free);
    const int result =
        pcre2_match(code_.get(), reinterpret_cast<PCRE2_SPTR>(name.data()), name.size(), 0, 0, data.get(), nullptr);
    return result >= PCRE2_ERROR_NOMATCH ? std::optional(result >= 0) : std::nullopt;
  }

 private:
  std::shared_ptr<pcre2_code> code_;
};

}  // namespace

// The schema is flattened into what its parts say about each name. A part either always applies, or lies in a branch.
class ParameterTypes::Index {
 public:
  explicit Index(const Json& schema) : links_(schema) { add_part(schema, kAlways, 0); }

  bool lists(std::string_view name) const { return properties_.contains(name); }
  bool lists_any() const { return !properties_.empty(); }

  SchemaTypes of(std::string_view name, const RuledOut& ruled_out) const {
    const std::vector<Rule> rules = rules_for(name);
    const auto is_ruled_out = [&](const Rule& rule) {
      return rule.branch >= 0 && rule.branch < std::ssize(ruled_out) && ruled_out[rule.branch];
    };
    TypeSet always = kAnyType;
    TypeSet possible = 0;
    TypeSet excluded = 0;
    for (const Rule& rule : rules) {
      if (rule.branch == kAlways) always &= rule.types;
      if (rule.branch != kAlways) (is_ruled_out(rule) ? excluded : possible) |= rule.types;
    }
    // A branch that is silent on the name allows anything, but the model that writes the name means one that is not.
    // Branches narrow a type that always applies only once an earlier argument has chosen among them.
    TypeSet types = always;
    if ((always == kAnyType || excluded != 0) && (always & possible) != 0) types &= possible;
    if (types == kAnyType && possible == 0 && excluded != 0) types = excluded;
    return described(types, rules);
  }

  void rule_out(std::string_view name, std::string_view json, RuledOut& ruled_out) const {
    const auto found = properties_.find(name);
    if (found == properties_.end() || branches_ == 0) return;
    const Json value = Json::parse(json, nullptr, false);
    if (!value.is_primitive()) return;
    ruled_out.resize(branches_);
    for (const Rule& rule : found->second) {
      const Json* target = links_.target(*rule.schema);
      const std::span<const Json> values = listed_values(target != nullptr ? *target : *rule.schema);
      const bool contradicts = !values.empty() && std::find(values.begin(), values.end(), value) == values.end();
      if (rule.branch >= 0 && contradicts && !value.is_null()) ruled_out[rule.branch] = true;
    }
  }

 private:
  static constexpr int kAlways = -1;
  static constexpr int kSeveralBranches = -2;

  // What one part of the schema says about a name.
  struct Rule {
    const Json* schema;
    TypeSet types;
    int branch;
    bool part_has_additional;  // The part also has a rule for the names that it does not list.
  };

  struct PatternRule {
    NamePattern pattern;
    Rule rule;
  };

  std::vector<Rule> rules_for(std::string_view name) const {
    const auto found = properties_.find(name);
    std::vector<Rule> rules = found == properties_.end() ? std::vector<Rule>() : found->second;
    for (const auto& [pattern, rule] : patterns_) {
      const std::optional<bool> matches = pattern.matches(name);
      if (matches == true) rules.push_back(rule);
      if (!matches) rules.push_back({rule.schema, rule.types, kSeveralBranches, false});
    }
    if (unmatched_.schema != nullptr) rules.push_back(unmatched_);
    const auto exempt = std::ranges::count(rules, true, &Rule::part_has_additional);
    if (exempt < additional_parts_) rules.push_back(additional_);
    return rules;
  }

  SchemaTypes described(TypeSet types, const std::vector<Rule>& rules) const {
    SchemaTypes result;
    std::unordered_set<const Json*> seen;
    if ((types & kListedString) != 0) {
      for (const Rule& rule : rules) collect_strings(*rule.schema, 0, seen, result);
    }
    if (types == kAnyType) return result;
    result.string = (types & (kListedString | kOtherString)) != 0;
    result.only_choices = result.string && (types & kOtherString) == 0;
    result.number = (types & (kInteger | kFraction)) != 0;
    result.fraction = (types & kFraction) != 0;
    result.boolean = (types & kBoolean) != 0;
    result.null = (types & kNull) != 0;
    result.object = (types & kObject) != 0;
    result.array = (types & kArray) != 0;
    return result;
  }

  void collect_strings(const Json& schema, int depth, std::unordered_set<const Json*>& seen, SchemaTypes& types) const {
    if (!schema.is_object() || depth > kMaxDepth || !seen.insert(&schema).second) return;
    for (const Json& value : listed_values(schema)) {
      if (value.is_string()) types.choices.emplace_back(value.get_ref<const std::string&>());
    }
    for (const char* keyword : {"pattern", "format", "minLength", "maxLength"}) {
      types.describes_string |= schema.contains(keyword);
    }
    for (const char* keyword : {"allOf", "anyOf", "oneOf"}) {
      for (const Json& inner : items_of(schema, keyword)) collect_strings(inner, depth + 1, seen, types);
    }
    if (const Json* target = links_.target(schema)) collect_strings(*target, depth + 1, seen, types);
  }

  TypeSet types_of(const Json& schema, int depth) {
    if (schema == false) return 0;
    if (!schema.is_object() || depth > kMaxDepth) return kAnyType;
    // A reference back into a schema adds nothing to it.
    if (const auto [known, is_new] = types_.try_emplace(&schema, 0); !is_new) return known->second;
    TypeSet types = kAnyType;
    const auto narrow = [&types](std::span<const Json> alternatives, const auto& types_of_one) {
      TypeSet any = alternatives.empty() ? kAnyType : 0;
      for (const Json& alternative : alternatives) any |= types_of_one(alternative);
      types &= any;
    };
    const auto of_schema = [&](const Json& inner) { return types_of(inner, depth + 1); };
    const auto of_name = [](const Json& name) {
      return name.is_string() ? types_named(name.get_ref<const std::string&>()) : kAnyType;
    };
    const Json& type = json_member(schema, "type");
    narrow(type.is_array() ? items_of(schema, "type") : std::span(&type, 1), of_name);
    narrow(listed_values(schema), type_of);
    narrow(items_of(schema, "anyOf"), of_schema);
    narrow(items_of(schema, "oneOf"), of_schema);
    for (const Json& inner : items_of(schema, "allOf")) types &= of_schema(inner);
    if (const Json* target = links_.target(schema)) types &= of_schema(*target);
    if (schema.contains("if")) types &= of_schema(json_member(schema, "then")) | of_schema(json_member(schema, "else"));
    if (json_member(schema, "nullable") == true) types |= kNull;
    return types_[&schema] = types;
  }

  // A part is visited again if another branch shares it, or if it turns out to apply always: three times at most.
  bool is_news(const Json& part, int& branch) {
    const auto [seen, is_new] = parts_.try_emplace(&part, branch);
    if (is_new) return true;
    if (seen->second == branch || seen->second == kAlways) return false;
    if (branch != kAlways && seen->second == kSeveralBranches) return false;
    seen->second = branch = branch == kAlways ? kAlways : kSeveralBranches;
    return true;
  }

  void add_part(const Json& part, int branch, int depth) {
    if (!part.is_object() || depth > kMaxDepth || !is_news(part, branch)) return;
    add_rules(part, branch);
    if (const Json* target = links_.target(part)) add_part(*target, branch, depth + 1);
    for (const Json& inner : items_of(part, "allOf")) add_part(inner, branch, depth + 1);
    for (const char* keyword : {"anyOf", "oneOf"}) {
      for (const Json& inner : items_of(part, keyword)) add_part(inner, branches_++, depth + 1);
    }
    for (const char* keyword : {"dependencies", "dependentSchemas"}) {
      for (const Json& inner : json_member(part, keyword)) add_part(inner, branches_++, depth + 1);
    }
    if (!part.contains("if")) return;
    const int met = branches_++;
    add_part(json_member(part, "if"), met, depth + 1);
    add_part(json_member(part, "then"), met, depth + 1);
    add_part(json_member(part, "else"), branches_++, depth + 1);
  }

  static void merge(Rule& into, const Json& schema, TypeSet types) {
    into.schema = &schema;
    into.types |= types;
  }

  void add_rules(const Json& part, int branch) {
    const Json& additional =
        json_member(part, part.contains("additionalProperties") ? "additionalProperties" : "unevaluatedProperties");
    const TypeSet additional_types = types_of(additional, 0);
    const bool has_additional = additional_types != 0 && additional_types != kAnyType;
    if (has_additional) {
      ++additional_parts_;
      merge(additional_, additional, additional_types);
    }
    if (const Json& properties = json_member(part, "properties"); properties.is_object()) {
      for (const auto& [name, schema] : properties.get_ref<const Json::object_t&>()) {
        properties_[name].push_back({&schema, types_of(schema, 0), branch, has_additional});
      }
    }
    if (const Json& patterns = json_member(part, "patternProperties"); patterns.is_object()) {
      for (const auto& [pattern, schema] : patterns.get_ref<const Json::object_t&>()) {
        if (patterns_.size() == kMaxPatterns) {
          merge(unmatched_, schema, types_of(schema, 0));
        } else {
          patterns_.push_back({NamePattern(pattern), {&schema, types_of(schema, 0), branch, has_additional}});
        }
      }
    }
  }

  const SchemaLinks links_;
  std::unordered_map<const Json*, TypeSet> types_;
  std::unordered_map<const Json*, int> parts_;  // with the branch of each
  int branches_ = 0;
  std::unordered_map<std::string_view, std::vector<Rule>> properties_;
  std::vector<PatternRule> patterns_;
  Rule unmatched_{nullptr, 0, kSeveralBranches, false};   // for the patterns beyond kMaxPatterns, together
  Rule additional_{nullptr, 0, kSeveralBranches, false};  // for the names that parts do not list, together
  int additional_parts_ = 0;
};

ParameterTypes::ParameterTypes(const Json& schema) : index_(std::make_shared<const Index>(schema)) {}

SchemaTypes ParameterTypes::of(std::string_view name, const RuledOut& ruled_out) const {
  return index_->of(name, ruled_out);
}

void ParameterTypes::rule_out(std::string_view name, std::string_view json, RuledOut& ruled_out) const {
  index_->rule_out(name, json, ruled_out);
}

bool ParameterTypes::lists(std::string_view name) const { return index_->lists(name); }
bool ParameterTypes::lists_any() const { return index_->lists_any(); }

}  // namespace lockstep
