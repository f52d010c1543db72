#include "text/grammar/schema/number_set.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <limits>
#include <utility>

#include "base/error.h"

namespace lockstep::grammar {
namespace {

constexpr size_t kMostStepDigits = 100;

std::vector<Decimal> mirrored(const std::vector<Decimal>& sorted) {
  std::vector<Decimal> others;
  std::transform(sorted.rbegin(), sorted.rend(), std::back_inserter(others), [](const Decimal& each) { return -each; });
  return others;
}

}  // namespace

const Decimal& NumberSet::greatest() {
  static const Decimal greatest = Decimal::of(std::numeric_limits<double>::max());
  return greatest;
}

void NumberSet::keep_from(const Decimal& bound, bool inclusive) {
  low = std::max(low, bound);
  if (!inclusive && low == bound) remove({bound});
}

void NumberSet::keep_up_to(const Decimal& bound, bool inclusive) {
  high = std::min(high, bound);
  if (!inclusive && high == bound) remove({bound});
}

void NumberSet::keep_multiples(const Decimal& factor) {
  step = step ? step->least_common_multiple(factor) : factor;
  if (step->digits.size() > kMostStepDigits) {
    fail<UsageError>("'multipleOf': the common multiple has more than {} digits", kMostStepDigits);
  }
}

void NumberSet::keep_only(const std::vector<Decimal>& numbers) {
  const std::vector<Decimal> before = only.value_or(numbers);
  std::set_intersection(before.begin(), before.end(), numbers.begin(), numbers.end(),
                        std::back_inserter(only.emplace()));
}

void NumberSet::remove(const std::vector<Decimal>& numbers) {
  const std::vector<Decimal> before = std::exchange(excluded, {});
  std::set_union(before.begin(), before.end(), numbers.begin(), numbers.end(), std::back_inserter(excluded));
}

bool NumberSet::is_ruled_out(const Decimal& number) const {
  return number < low || number > high || std::binary_search(excluded.begin(), excluded.end(), number) ||
         std::any_of(non_factors.begin(), non_factors.end(),
                     [&](const Decimal& each) { return number.is_multiple_of(each); });
}

bool NumberSet::contains(const Decimal& number) const {
  return !is_ruled_out(number) && (!step || number.is_multiple_of(*step)) &&
         (!only || std::binary_search(only->begin(), only->end(), number));
}

bool NumberSet::survives_rounding(const Decimal& number) const {
  using Limits = std::numeric_limits<double>;
  // So large a double is a multiple of other things than the number was.
  if (step && step->digits != "1" && number.exponent > Limits::digits10) return false;
  if (number.digits.size() <= Limits::digits10 && number.exponent > Limits::min_exponent10) return true;
  return !is_ruled_out(Decimal::of(number.to_double()));
}

std::optional<Decimal> NumberSet::first_from(Decimal number, const Taken& taken) const {
  number = std::max(number, low);
  const auto is_free = [&](const Decimal& each) { return contains(each) && !(taken && taken(each)); };
  if (only) {
    const auto found = std::find_if(std::lower_bound(only->begin(), only->end(), number), only->end(), is_free);
    return found == only->end() ? std::nullopt : std::optional(*found);
  }
  if (!step) return number < high || is_free(number) ? std::optional(number) : std::nullopt;
  for (const Decimal& each : non_factors) {
    if (step->is_multiple_of(each)) return std::nullopt;
  }
  for (number = number.multiple_from(*step, false); number <= high; number = number.multiple_from(*step, true)) {
    if (is_free(number)) return number;
  }
  return std::nullopt;
}

NumberSet NumberSet::magnitudes(bool negative) const {
  NumberSet side = *this;
  if (negative) {
    side.low = -high;
    side.high = -low;
    side.excluded = mirrored(excluded);
    if (only) side.only = mirrored(*only);
  }
  side.keep_from({}, true);
  // Beyond this a client's double has no fraction, and could be any multiple.
  if (!digits_only && !only && !non_factors.empty())
    side.keep_up_to(std::max(side.low, Decimal::parse("1e14")).times_ten_to(1), true);
  // Otherwise 0.999... could grow until it rounds to an exclusive bound of 1, and then never end.
  if (!step && !only && side.low < side.high) {
    const double least = side.low.to_double();
    const double most = side.high.to_double();
    if (side.is_ruled_out(side.low)) side.keep_from(Decimal::of(std::nextafter(least, most)), true);
    if (side.is_ruled_out(side.high)) side.keep_up_to(Decimal::of(std::nextafter(most, least)), true);
  }
  return side;
}

}  // namespace lockstep::grammar
