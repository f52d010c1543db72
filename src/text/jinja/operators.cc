#include "text/jinja/operators.h"

#include <algorithm>
#include <cmath>

#include "base/utf8.h"
#include "text/jinja/builtins.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"

namespace lockstep::jinja {
namespace {

using Type = Value::Type;

int64_t fitting(__int128 value) {
  if (value > INT64_MAX || value < INT64_MIN) fail<UsageError>("an integer exceeds 64 bits");
  return static_cast<int64_t>(value);
}

Value real_arithmetic(Operator op, double a, double b) {
  if (op == Operator::kAdd) return a + b;
  if (op == Operator::kSubtract) return a - b;
  if (op == Operator::kMultiply) return a * b;
  if (op == Operator::kPower) return std::pow(a, b);
  if (b == 0) fail<UsageError>("division by zero");
  if (op == Operator::kDivide) return a / b;
  double remainder = std::fmod(a, b);
  if (remainder != 0 && (remainder < 0) != (b < 0)) remainder += b;
  return op == Operator::kModulo ? remainder : std::round((a - remainder) / b);
}

Value integer_arithmetic(Operator op, __int128 a, __int128 b) {
  if (op == Operator::kAdd) return fitting(a + b);
  if (op == Operator::kSubtract) return fitting(a - b);
  if (op == Operator::kMultiply) return fitting(a * b);
  if (op == Operator::kPower) {
    int64_t power = 1;
    // Beyond 64 factors the result has overflowed, or only the exponent's parity matters.
    for (__int128 count = b > 64 ? 64 + b % 2 : b; count > 0; --count) power = fitting(power * a);
    return power;
  }
  if (b == 0) fail<UsageError>("division by zero");
  const __int128 quotient = a / b - static_cast<int>(a % b != 0 && (a < 0) != (b < 0));
  return fitting(op == Operator::kModulo ? a - quotient * b : quotient);
}

Value concatenate(const MarkedText& left, const MarkedText& right) {
  check_room(left.size() + right.size());
  MarkedText joined;
  joined.reserve(left.size() + right.size());
  joined.append(left);
  joined.append(right);
  return joined;
}

Value repeat(const Value& sequence, int64_t count) {
  const size_t size = sequence.is_text() ? sequence.as_text().size() : sequence.as_list().size() * sizeof(Value);
  if (size == 0 || count < 0) count = 0;
  check_room(static_cast<size_t>(std::min<__int128>(static_cast<__int128>(size) * count, INT64_MAX)));
  spend(static_cast<size_t>(count));
  if (sequence.is_text()) {
    TextBuilder text;
    while (count-- > 0) text.append(sequence.as_text());
    return text.take();
  }
  const std::vector<Value>& once = sequence.as_list().items();
  std::vector<Value> items;
  while (count-- > 0) items.insert(items.end(), once.begin(), once.end());
  return Value::list(std::move(items), sequence.type());
}

Value arithmetic(Operator op, const Value& left, const Value& right) {
  if (left.is_number() && right.is_number()) {
    const bool whole = left.is_integral() && right.is_integral() && op != Operator::kDivide &&
                       (op != Operator::kPower || right.as_integer() >= 0);
    return whole ? integer_arithmetic(op, left.as_integer(), right.as_integer())
                 : real_arithmetic(op, left.as_real(), right.as_real());
  }
  if (op == Operator::kAdd && left.is_text() && right.is_text() && (left.is_safe() || right.is_safe())) {
    return concatenate(apply_filter("escape", left, {}).as_text(), apply_filter("escape", right, {}).as_text())
        .marked_safe();
  }
  if (op == Operator::kAdd && left.is_text()) return concatenate(left.as_text(), right.as_text());
  if (op == Operator::kAdd && left.is_list()) {
    const std::vector<Value>& tail = right.as_list().items();
    std::vector<Value> items = elements(left);
    items.insert(items.end(), tail.begin(), tail.end());
    return Value::list(std::move(items), left.type());
  }
  if (op == Operator::kMultiply && (left.is_text() || left.is_list())) return repeat(left, right.as_integer());
  if (op == Operator::kMultiply && (right.is_text() || right.is_list())) return repeat(right, left.as_integer());
  if (op == Operator::kModulo && left.is_text()) return format_percent(left.as_text(), right);
  (left.is_number() ? right : left).refuse("a number");
}

bool contains(const Value& container, const Value& item) {
  if (container.is_text()) return find(container.as_string(), item.as_string()) != std::string_view::npos;
  if (container.is_dict()) return container.as_dict().find(item) != nullptr;
  if (!container.is_defined()) return false;
  const std::vector<Value>& items = container.as_list().items();
  return std::any_of(items.begin(), items.end(), [&](const Value& other) { return equal(other, item); });
}

bool equal_dicts(const Dict& left, const Dict& right) {
  if (left.size() != right.size()) return false;
  for (size_t i = 0; i < left.size(); ++i) {
    const Value* other = right.find(left.keys()[i]);
    if (other == nullptr || !equal(left.values()[i], *other)) return false;
  }
  return true;
}

struct SliceRange {
  int64_t first;
  int64_t step;
  int64_t count;
};

SliceRange slice_range(int64_t size, const Value& start, const Value& stop, const Value& stride) {
  const int64_t step = stride.is_nothing() ? 1 : std::clamp(stride.as_integer(), -size - 1, size + 1);
  if (step == 0) fail<UsageError>("a slice's step cannot be zero");
  const int64_t low = step > 0 ? 0 : -1;
  const int64_t high = low + size;
  const auto bound = [&](const Value& value, int64_t otherwise) {
    if (value.is_nothing()) return otherwise;
    return std::clamp(value.as_integer() < 0 ? value.as_integer() + size : value.as_integer(), low, high);
  };
  const int64_t first = bound(start, step > 0 ? low : high);
  const int64_t last = bound(stop, step > 0 ? high : low);
  return {first, step, std::max<int64_t>(0, (last - first + step + (step > 0 ? -1 : 1)) / step)};
}

}  // namespace

bool equal(const Value& left, const Value& right) {
  const Nesting nesting;
  if (left.is_integral() && right.is_integral()) return left.as_integer() == right.as_integer();
  if (left.is_number() && right.is_number()) return left.as_real() == right.as_real();
  if (left.type() != right.type()) return false;
  if (left.is_text()) {
    if (left.as_text().size() == right.as_text().size()) spend_on_bytes(left.as_text().size());
    return left.as_string() == right.as_string();
  }
  if (left.is_nothing() || left.is_same(right)) return true;
  if (left.is_dict()) return equal_dicts(left.as_dict(), right.as_dict());
  if (!left.is_list()) return false;
  const std::vector<Value>& a = left.as_list().items();
  const std::vector<Value>& b = right.as_list().items();
  return std::equal(a.begin(), a.end(), b.begin(), b.end(), equal);
}

bool less(const Value& left, const Value& right) {
  const Nesting nesting;
  if (left.is_integral() && right.is_integral()) return left.as_integer() < right.as_integer();
  if (left.is_text()) {
    spend_on_bytes(std::min(left.as_text().size(), right.as_text().size()));
    return left.as_string() < right.as_string();
  }
  if (!left.is_list()) return left.as_real() < right.as_real();
  const std::vector<Value>& a = left.as_list().items();
  const std::vector<Value>& b = right.as_list().items();
  const auto [in_a, in_b] = std::mismatch(a.begin(), a.end(), b.begin(), b.end(), equal);
  return in_b != b.end() && (in_a == a.end() || less(*in_a, *in_b));
}

Value apply(Operator op, const Value& left, const Value& right) {
  switch (op) {
    case Operator::kConcatenate:
      return concatenate(to_text(left).as_text(), to_text(right).as_text());
    case Operator::kEqual:
      return equal(left, right);
    case Operator::kNotEqual:
      return !equal(left, right);
    case Operator::kLess:
      return less(left, right);
    case Operator::kLessOrEqual:
      return !less(right, left);
    case Operator::kGreater:
      return less(right, left);
    case Operator::kGreaterOrEqual:
      return !less(left, right);
    case Operator::kIn:
      return contains(right, left);
    case Operator::kNotIn:
      return !contains(right, left);
    default:
      return arithmetic(op, left, right);
  }
}

size_t length(const Value& value) {
  if (!value.is_defined()) return 0;
  if (value.is_dict()) return value.as_dict().size();
  if (!value.is_text()) return value.as_list().size();
  spend(value.as_text().size() / 16);
  return count_code_points(value.as_string());
}

std::vector<Value> elements(const Value& value) {
  if (!value.is_defined()) return {};
  if (value.is_text()) return characters(value.as_text());
  const std::vector<Value>& items = value.is_dict() ? value.as_dict().keys() : value.as_list().items();
  spend(items.size() / 2);
  check_room(items.size() * sizeof(Value));
  return items;
}

Value get_attribute(const Value& owner, const Value& name) {
  if (!owner.is_defined()) owner.refuse("a value");
  if (const Method method = find_method(owner, name.as_string())) {
    return Value::function([owner, method](const Arguments& arguments) { return method(owner, arguments); });
  }
  if (owner.is_dict() || owner.type() == Type::kNamespace) {
    if (const Value* found = owner.as_dict().find(name)) return *found;
  } else if (owner.type() == Type::kObject) {
    if (Value found = owner.as_object().attribute(name.as_string()); found.is_defined()) return found;
  }
  return Value::undefined(name);
}

Value get_item(const Value& owner, const Value& key) {
  if (!owner.is_defined()) owner.refuse("a value");
  if (owner.is_dict()) {
    if (const Value* found = owner.as_dict().find(key)) return *found;
  }
  if (key.is_text()) return get_attribute(owner, key);
  if (!key.is_integral() || !(owner.is_list() || owner.is_text())) return {};
  const auto size = static_cast<int64_t>(length(owner));
  const int64_t index = key.as_integer() < 0 ? key.as_integer() + size : key.as_integer();
  if (index < 0 || index >= size) return {};
  return owner.is_list() ? owner.as_list()[static_cast<size_t>(index)] : get_slice(owner, index, index + 1, {});
}

Value get_slice(const Value& owner, const Value& start, const Value& stop, const Value& step) {
  if (!owner.is_text() && !owner.is_list()) owner.refuse("a string or a list");
  const SliceRange range = slice_range(static_cast<int64_t>(length(owner)), start, stop, step);
  if (owner.is_text() && range.step == 1) {
    const size_t begin = skip_characters(owner.as_string(), 0, static_cast<size_t>(range.first));
    return owner.as_text().slice(begin, skip_characters(owner.as_string(), begin, static_cast<size_t>(range.count)));
  }
  const Value source = owner.is_text() ? Value::list(elements(owner)) : owner;
  std::vector<Value> items;
  for (int64_t i = 0; i < range.count; ++i) {
    items.push_back(source.as_list()[static_cast<size_t>(range.first + i * range.step)]);
  }
  return owner.is_text() ? join(items, {}) : Value::list(std::move(items), owner.type());
}

}  // namespace lockstep::jinja
