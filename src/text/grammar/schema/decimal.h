#pragma once

#include <compare>
#include <string>
#include <string_view>

namespace lockstep::grammar {

// An exact decimal number: 0.DIGITS times ten to the `exponent`.
struct Decimal {
  // `text` is a JSON number, or a prefix of one that ends before its exponent.
  static Decimal parse(std::string_view text);
  // The shortest decimal that reads back as `value`, which is finite.
  static Decimal of(double value);

  bool is_zero() const { return digits.empty(); }
  bool is_integer() const { return exponent >= static_cast<int>(digits.size()); }
  double to_double() const;
  // Equal numbers have equal texts.
  std::string text() const;

  Decimal operator-() const { return {!negative && !is_zero(), digits, exponent}; }
  Decimal times_ten_to(int power) const { return {negative, digits, is_zero() ? 0 : exponent + power}; }
  // Adds ten to the `power`. This is a multiple of that, and not negative.
  Decimal plus_ten_to(int power) const;

  // `step` is positive in these three.
  bool is_multiple_of(const Decimal& step) const;
  // The least multiple that is at least this number, or above it.
  Decimal multiple_from(const Decimal& step, bool above) const;
  Decimal least_common_multiple(const Decimal& step) const;

  bool operator==(const Decimal&) const = default;
  std::strong_ordering operator<=>(const Decimal& other) const;

  bool negative = false;
  std::string digits;  // with no zero at either end
  int exponent = 0;
};

}  // namespace lockstep::grammar
