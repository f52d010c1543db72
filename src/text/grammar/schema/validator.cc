#include "text/grammar/schema/validator.h"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>
#include <vector>

#include "base/utf8.h"
#include "text/bpe/regex.h"

namespace lockstep::grammar {
namespace {

using Kind = Formula::Kind;

constexpr size_t kMostNesting = 1024;
constexpr int kMostRecursion = 5000;
constexpr int64_t kMostSteps = 20'000'000;

// Unlike a Json, it keeps every digit of a number.
struct Value {
  Types type = kNull;
  Decimal number;
  std::string text;
  std::vector<Value> children;
  std::map<std::string, size_t> names;  // each member's place among the children
};

class ValueBuilder final : public nlohmann::json_sax<Json> {
 public:
  bool null() override { return add({}); }
  bool boolean(bool value) override { return add({value ? kTrue : kFalse}); }
  bool number_integer(int64_t value) override { return number_float(0, std::to_string(value)); }
  bool number_unsigned(uint64_t value) override { return number_float(0, std::to_string(value)); }
  bool number_float(double, const std::string& text) override { return add({kNumber, Decimal::parse(text)}); }
  bool string(std::string& text) override { return add({kString, {}, std::move(text)}); }
  bool binary(binary_t&) override { return false; }
  bool start_object(size_t) override { return open(kObject); }
  bool start_array(size_t) override { return open(kArray); }
  bool key(std::string& name) override { return open_.back().names.emplace(name, open_.back().children.size()).second; }
  bool end_object() override { return end_array(); }
  bool end_array() override {
    Value whole = std::move(open_.back());
    open_.pop_back();
    return add(std::move(whole));
  }
  bool parse_error(size_t, const std::string&, const Json::exception&) override { return false; }

  const Value& root() const { return open_[0].children[0]; }

 private:
  bool add(Value value) {
    open_.back().children.push_back(std::move(value));
    return true;
  }
  bool open(Types type) {
    open_.push_back({type});
    return open_.size() <= kMostNesting;
  }

  std::vector<Value> open_{1};
};

// Equal values have equal spellings, and no others do.
void spell(const Value& value, std::string& text) {
  text += fmt::format("{} {} {} {}:{}", value.type, value.number.text(), value.children.size(), value.text.size(),
                      value.text);
  for (const auto& [name, place] : value.names) {
    text += fmt::format("{}:{}", name.size(), name);
    spell(value.children[place], text);
  }
  if (value.type != kArray) return;
  for (const Value& item : value.children) spell(item, text);
}

bool is_pattern(std::string_view text) {
  try {
    const Regex compiled(text);
    return true;
  } catch (const Error&) {
    return false;
  }
}

class Validator {
 public:
  explicit Validator(const Formulas& formulas) : formulas_(formulas) {}

  bool meets(Term term, const Value& value) {
    if (++steps_ > kMostSteps || ++depth_ > kMostRecursion) fail<UsageError>("it is too complex to check");
    const Formula& formula = formulas_[term];
    bool result = false;
    // Without the record, a subschema that is reached in several ways could take exponential time.
    if (formula.kind == Kind::kSubschema) {
      const auto [known, is_new] = known_.try_emplace({term.index(), &value});
      if (is_new) known->second = holds(formula, value);
      result = known->second;
    } else {
      result = holds(formula, value);
    }
    --depth_;
    return result != term.negated();
  }

  // A JSON pointer to the innermost value that is plainly at fault.
  std::string blame(Term term, const Value& value) {
    const Formula& formula = formulas_[term];
    if (term.negated()) return "";
    if (formula.kind <= Kind::kSubschema) {
      return blame(
          *std::find_if(formula.parts.begin(), formula.parts.end(), [&](Term part) { return !meets(part, value); }),
          value);
    }
    for (const auto& [step, child] : children(formula, value)) {
      if (!meets(formula.parts[0], *child)) return "/" + step + blame(formula.parts[0], *child);
    }
    return "";
  }

 private:
  // Those of which the formula says that they all meet its part, each with its name or place.
  std::vector<std::pair<std::string, const Value*>> children(const Formula& formula, const Value& value) {
    std::vector<std::pair<std::string, const Value*>> found;
    if (formula.kind == Kind::kItem || formula.kind == Kind::kItems) {
      const size_t end = std::min(value.children.size(), formula.kind == Kind::kItem ? formula.count + 1UL : SIZE_MAX);
      for (size_t place = formula.count; place < end; ++place)
        found.emplace_back(std::to_string(place), &value.children[place]);
    } else if (formula.kind == Kind::kProperty) {
      const auto member = value.names.find(formulas_.name(formula.name));
      if (member != value.names.end()) found.emplace_back(member->first, &value.children[member->second]);
    } else if (formula.kind == Kind::kMembers) {
      steps_ += std::ssize(value.names);
      for (const auto& [name, place] : value.names) {
        if (formula.dfa->matches(name)) found.emplace_back(name, &value.children[place]);
      }
    }
    return found;
  }

  bool holds(const Formula& formula, const Value& value) {
    if ((formula.types & value.type) == 0) return formula.kind != Kind::kTypes;
    const auto met = [&](Term part) { return meets(part, value); };
    steps_ += std::ssize(value.text) / 16;
    switch (formula.kind) {
      case Kind::kAll:
      case Kind::kSubschema:
        return std::all_of(formula.parts.begin(), formula.parts.end(), met);
      case Kind::kOne:
        return std::count_if(formula.parts.begin(), formula.parts.end(), met) == 1;
      case Kind::kTypes:
      case Kind::kUnknown:
      case Kind::kListed:
        return true;
      case Kind::kSize:
        return count_code_points(value.text) + value.children.size() >= static_cast<size_t>(formula.count);
      case Kind::kText:
        return formula.dfa->matches(value.text);
      case Kind::kPattern:
        return is_pattern(value.text);
      case Kind::kInteger:
        return value.number.is_integer();
      case Kind::kAtLeast:
        return value.number >= formula.numbers[0];
      case Kind::kAbove:
        return value.number > formula.numbers[0];
      case Kind::kMultiple:
        return value.number.is_multiple_of(formula.numbers[0]);
      case Kind::kAmong:
        return std::binary_search(formula.numbers.begin(), formula.numbers.end(), value.number);
      case Kind::kContains:
        return std::count_if(value.children.begin(), value.children.end(),
                             [&](const Value& item) { return meets(formula.parts[0], item); }) >= formula.count;
      case Kind::kUnique:
        return are_unique(value.children);
      case Kind::kRequired:
        return value.names.contains(formulas_.name(formula.name));
      case Kind::kNames:
        return std::all_of(value.names.begin(), value.names.end(), [&](const auto& member) {
          return meets(formula.parts[0],
                       names_.try_emplace(member.first, Value{kString, {}, member.first}).first->second);
        });
      case Kind::kItem:
      case Kind::kItems:
      case Kind::kProperty:
      case Kind::kMembers:
        break;
    }
    const auto found = children(formula, value);
    return std::all_of(found.begin(), found.end(),
                       [&](const auto& child) { return meets(formula.parts[0], *child.second); });
  }

  bool are_unique(const std::vector<Value>& items) {
    std::set<std::string> spellings;
    for (const Value& item : items) {
      std::string text;
      spell(item, text);
      steps_ += std::ssize(text);
      if (!spellings.insert(std::move(text)).second) return false;
    }
    return true;
  }

  const Formulas& formulas_;
  std::map<std::pair<int, const Value*>, bool> known_;
  std::map<std::string, Value> names_;  // kept, since `known_` goes by address
  int64_t steps_ = 0;
  int depth_ = 0;
};

}  // namespace

std::string find_violation(const Schema& schema, std::string_view text) {
  ValueBuilder builder;
  if (!Json::sax_parse(text, &builder)) return "it is not JSON, or repeats a name";
  Validator validator(schema.formulas);
  try {
    if (validator.meets(schema.root, builder.root())) return "";
    const std::string place = validator.blame(schema.root, builder.root());
    return place.empty() ? "the value as a whole is invalid" : fmt::format("the value at {:.200} is invalid", place);
  } catch (const UsageError& error) {
    return error.what();
  }
}

}  // namespace lockstep::grammar
