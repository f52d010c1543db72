#include "text/grammar/schema/decimal.h"

#include <fmt/core.h>

#include <algorithm>
#include <boost/multiprecision/cpp_int.hpp>
#include <charconv>
#include <cmath>

namespace lockstep::grammar {
namespace {

using Integer = boost::multiprecision::number<boost::multiprecision::cpp_int_backend<>, boost::multiprecision::et_off>;

// Far beyond a double, and small enough to compute with.
constexpr int kMostExponent = 9999;

int last_place(const Decimal& number) { return number.exponent - static_cast<int>(number.digits.size()); }

// `number` in units of ten to the `place`, which is at most its last place.
Integer in_units(const Decimal& number, int place) {
  if (number.is_zero()) return 0;
  const Integer units = Integer(number.digits) * pow(Integer(10), last_place(number) - place);
  return number.negative ? -units : units;
}

Decimal of_units(const Integer& units, int place) { return Decimal::parse(units.str()).times_ten_to(place); }

}  // namespace

Decimal Decimal::parse(std::string_view text) {
  Decimal number;
  const size_t mark = std::min(text.find_first_of("eE"), text.size());
  bool in_fraction = false;
  for (const char c : text.substr(0, mark)) {
    if (c == '.') {
      in_fraction = true;
    } else if (c != '-' && (c != '0' || !number.digits.empty())) {
      number.digits += c;
      if (!in_fraction) ++number.exponent;
    } else if (in_fraction) {
      --number.exponent;
    }
  }
  number.digits.erase(number.digits.find_last_not_of('0') + 1);
  if (number.is_zero()) return {};
  number.negative = text[0] == '-';
  int power = 0;
  for (const char c : text.substr(mark)) {
    if (c >= '0' && c <= '9') power = std::min(10 * power + c - '0', kMostExponent);
  }
  return number.times_ten_to(text.find('-', mark) == std::string_view::npos ? power : -power);
}

Decimal Decimal::of(double value) { return parse(fmt::format("{}", value)); }

double Decimal::to_double() const {
  const std::string spelt = text();
  double value = 0;
  if (std::from_chars(spelt.data(), spelt.data() + spelt.size(), value).ec == std::errc() || exponent < 0) return value;
  return negative ? -HUGE_VAL : HUGE_VAL;
}

std::string Decimal::text() const { return fmt::format("{}0.{}0e{}", negative ? "-" : "", digits, exponent); }

Decimal Decimal::plus_ten_to(int power) const {
  if (is_zero()) return {false, "1", power + 1};
  Decimal sum = *this;
  sum.digits.resize(exponent - power, '0');
  sum.digits.erase(sum.digits.find_last_not_of('9') + 1);
  if (sum.digits.empty()) return {false, "1", exponent + 1};
  ++sum.digits.back();
  return sum;
}

bool Decimal::is_multiple_of(const Decimal& step) const {
  if (is_zero()) return true;
  if (last_place(*this) < last_place(step)) return false;
  return step.digits == "1" || in_units(*this, last_place(step)) % Integer(step.digits) == 0;
}

Decimal Decimal::multiple_from(const Decimal& step, bool above) const {
  if (!above && is_multiple_of(step)) return *this;
  const int place = std::min(last_place(*this), last_place(step));
  const Integer units = in_units(*this, place);
  const Integer stride = in_units(step, place);
  const Integer toward_zero = units - units % stride;
  return of_units(toward_zero > units ? toward_zero : toward_zero + stride, place);
}

Decimal Decimal::least_common_multiple(const Decimal& step) const {
  const int place = std::min(last_place(*this), last_place(step));
  return of_units(lcm(in_units(*this, place), in_units(step, place)), place);
}

std::strong_ordering Decimal::operator<=>(const Decimal& other) const {
  if (negative != other.negative) return other.negative <=> negative;
  if (is_zero() || other.is_zero()) return other.is_zero() <=> is_zero();
  const auto by_size = exponent != other.exponent ? exponent <=> other.exponent : digits <=> other.digits;
  return negative ? 0 <=> by_size : by_size;
}

}  // namespace lockstep::grammar
