#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "text/grammar/schema/decimal.h"

namespace lockstep::grammar {

// A set of numbers, all within the range of a double, since clients read them as that.
struct NumberSet {
  using Taken = std::function<bool(const Decimal&)>;

  static const Decimal& greatest();

  void keep_from(const Decimal& bound, bool inclusive);
  void keep_up_to(const Decimal& bound, bool inclusive);
  void keep_multiples(const Decimal& factor);
  // `numbers` are sorted in these two.
  void keep_only(const std::vector<Decimal>& numbers);
  void remove(const std::vector<Decimal>& numbers);

  bool contains(const Decimal& number) const;
  // Whether a client that rounds `number` to a double finds that it is neither out of bounds nor ruled out.
  bool survives_rounding(const Decimal& number) const;
  // The least member from `number` on that is not `taken`. Where members are dense, one may only lie just above it.
  std::optional<Decimal> first_from(Decimal number, const Taken& taken = {}) const;
  // The absolute values of the members with that sign, and 0 if that is a member.
  NumberSet magnitudes(bool negative) const;
  size_t size() const { return 4 + excluded.size() + non_factors.size() + (only ? only->size() : 0); }

  bool operator==(const NumberSet&) const = default;

  Decimal low = -greatest();
  Decimal high = greatest();
  std::optional<Decimal> step;               // every member is a multiple of it
  std::vector<Decimal> non_factors;          // no member is a multiple of one
  std::optional<std::vector<Decimal>> only;  // sorted
  std::vector<Decimal> excluded;             // sorted
  bool digits_only = false;                  // draft 4 and typed clients take neither 1.0 nor 1e3 for an integer

 private:
  bool is_ruled_out(const Decimal& number) const;
};

}  // namespace lockstep::grammar
