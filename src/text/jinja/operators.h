#pragma once

#include <cstdint>

#include "text/jinja/value.h"

namespace lockstep::jinja {

enum class Operator : uint8_t {
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kFloorDivide,
  kModulo,
  kPower,
  kConcatenate,
  kEqual,
  kNotEqual,
  kLess,
  kLessOrEqual,
  kGreater,
  kGreaterOrEqual,
  kIn,
  kNotIn,
};

Value apply(Operator op, const Value& left, const Value& right);
bool equal(const Value& left, const Value& right);
bool less(const Value& left, const Value& right);

size_t length(const Value& value);
// A copy of what a loop over `value` visits.
std::vector<Value> elements(const Value& value);

// As in Jinja, a.b prefers a method and a['b'] an item, and each falls back on the other.
Value get_attribute(const Value& owner, const Value& name);
Value get_item(const Value& owner, const Value& key);
// The bounds are none or undefined where left out.
Value get_slice(const Value& owner, const Value& start, const Value& stop, const Value& step);

}  // namespace lockstep::jinja
