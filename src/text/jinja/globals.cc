#include <array>

#include "base/utf8.h"
#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"

namespace lockstep::jinja {
namespace {

using Type = Value::Type;

constexpr int64_t kMaxRange = 100'000;  // As in Jinja's sandbox.

template <Type kType>
Value has_type(Self self, Args /*args*/) {
  return self.type() == kType;
}

template <Operator kOperator>
Value compares(Self self, Args args) {
  return apply(kOperator, self, args.get(0));
}

bool leaves_remainder(Self number, Self divisor, int64_t remainder) {
  return equal(apply(Operator::kModulo, number, divisor), remainder);
}

Value text_method(Self self, std::string_view name) {
  const Value text = to_text(self);
  return find_method(text, name)(text, {});
}

// An undefined value passes for an empty sequence.
Value is_iterable(Self self, Args /*args*/) {
  return !self.is_defined() || self.is_text() || self.is_list() || self.is_dict();
}

const MethodTable kTests = {
    {"boolean", has_type<Type::kBool>},
    {"callable", has_type<Type::kObject>},
    {"float", has_type<Type::kReal>},
    {"integer", has_type<Type::kInteger>},
    {"mapping", has_type<Type::kDict>},
    {"none", has_type<Type::kNone>},
    {"string", has_type<Type::kText>},
    {"undefined", has_type<Type::kUndefined>},
    {"defined", [](Self self, Args) { return Value(self.is_defined()); }},
    {"number", [](Self self, Args) { return Value(self.is_number()); }},
    {"true", [](Self self, Args) { return Value(self.is_same(true)); }},
    {"false", [](Self self, Args) { return Value(self.is_same(false)); }},
    {"sameas", [](Self self, Args args) { return Value(self.is_same(args.get(0))); }},
    {"iterable", is_iterable},
    {"sequence",
     [](Self self, Args args) { return self.type() == Type::kGenerator ? false : is_iterable(self, args); }},
    {"even", [](Self self, Args) { return Value(leaves_remainder(self, int64_t{2}, 0)); }},
    {"odd", [](Self self, Args) { return Value(leaves_remainder(self, int64_t{2}, 1)); }},
    {"divisibleby", [](Self self, Args args) { return Value(leaves_remainder(self, args.get(0), 0)); }},
    {"lower", [](Self self, Args) { return text_method(self, "islower"); }},
    {"upper", [](Self self, Args) { return text_method(self, "isupper"); }},
    {"filter", [](Self self, Args) { return Value(find_filter(self.as_string()) != nullptr); }},
    {"test", [](Self self, Args) { return Value(find_test(self.as_string()) != nullptr); }},
    {"in", compares<Operator::kIn>},
    {"==", compares<Operator::kEqual>},
    {"eq", compares<Operator::kEqual>},
    {"equalto", compares<Operator::kEqual>},
    {"!=", compares<Operator::kNotEqual>},
    {"ne", compares<Operator::kNotEqual>},
    {"<", compares<Operator::kLess>},
    {"lt", compares<Operator::kLess>},
    {"lessthan", compares<Operator::kLess>},
    {"<=", compares<Operator::kLessOrEqual>},
    {"le", compares<Operator::kLessOrEqual>},
    {">", compares<Operator::kGreater>},
    {"gt", compares<Operator::kGreater>},
    {"greaterthan", compares<Operator::kGreater>},
    {">=", compares<Operator::kGreaterOrEqual>},
    {"ge", compares<Operator::kGreaterOrEqual>},
};

Value range(Args args) {
  const bool has_start = args.positional.size() > 1;
  const int64_t stop = args.get(has_start ? 1 : 0).as_integer();
  const int64_t step = args.get_or(2, "", int64_t{1}).as_integer();
  if (step == 0) fail<UsageError>("a range's step cannot be zero");
  std::vector<Value> items;
  for (__int128 i = has_start ? args.get(0).as_integer() : 0; step > 0 ? i < stop : i > stop; i += step) {
    if (items.size() == kMaxRange) fail<LimitError>("the template makes a range of more than {} numbers", kMaxRange);
    items.emplace_back(static_cast<int64_t>(i));
  }
  return Value::list(std::move(items));
}

template <Type kType>
Value make_mapping(Args args) {
  Value mapping = Value::dict(kType);
  update_dict(mapping, args);
  return mapping;
}

Value joiner(Args args) {
  return Value::function([separator = to_text(args.get_or(0, "sep", ", ")), used = false](Args) mutable {
    return std::exchange(used, true) ? separator : "";
  });
}

class Cycler : public Object {
 public:
  explicit Cycler(std::vector<Value> items) : items_(Value::list(std::move(items))) {
    if (!items_.is_true()) fail<UsageError>("a cycler needs at least one item");
  }

  Value attribute(std::string_view name) const override {
    if (name == "current") return items_.as_list()[*turn_ % length(items_)];
    if (name != "next") return {};
    return Value::function([items = items_, turn = turn_](Args) { return items.as_list()[(*turn)++ % length(items)]; });
  }

  Value call(Args /*args*/) const override { fail<UsageError>("a cycler cannot be called"); }

 private:
  Value items_;
  std::shared_ptr<size_t> turn_ = std::make_shared<size_t>(0);
};

Value cycler(Args args) { return std::shared_ptr<Object>(std::make_shared<Cycler>(args.positional)); }

Value format_time(std::time_t now, const MarkedText& pattern) {
  spend(100 + pattern.size());
  std::tm local{};
  localtime_r(&now, &local);
  std::array<char, 1024> text{};
  const size_t size = std::strftime(text.data(), text.size(), pattern.str().c_str(), &local);
  return MarkedText(repair_utf8({text.data(), size}), !pattern.user_ranges().empty());
}

}  // namespace

Method find_test(std::string_view name) { return find_in(kTests, name); }

bool apply_test(std::string_view name, const Value& subject, const Arguments& arguments) {
  spend(1);
  const Method test = find_test(name);
  if (test == nullptr) fail<UsageError>("there is no test '{:.100}'", name);
  return test(subject, arguments).is_true();
}

void add_global_functions(Dict& scope, std::time_t now) {
  scope.set("range", Value::function(range));
  scope.set("dict", Value::function(make_mapping<Type::kDict>));
  scope.set("namespace", Value::function(make_mapping<Type::kNamespace>));
  scope.set("cycler", Value::function(cycler));
  scope.set("joiner", Value::function(joiner));
  scope.set("strftime_now", Value::function([now](Args args) { return format_time(now, args.get(0).as_text()); }));
  scope.set("raise_exception", Value::function([](Args args) -> Value {
              fail<Refusal>("{:.1000}", to_text(args.get(0, "message")).as_string());
            }));
}

}  // namespace lockstep::jinja
