#include "text/grammar/rules/number_rule.h"

#include <algorithm>
#include <optional>
#include <string>
#include <utility>

#include "text/grammar/schema/formula.h"

namespace lockstep::grammar {
namespace {

// A frame's notes hold the text so far.
enum Phase : uint8_t {
  kStart,
  kMinus,
  kZero,
  kWhole,
  kPoint,
  kFraction,
  kExponentMark,
  kExponentSign,
  kExponent,
  kNone
};

constexpr size_t kMostLength = 400;
constexpr size_t kMostMantissa = 18;  // with its point
constexpr int kLeastExponent = -330;  // a little below a double's
constexpr size_t kMostExponentDigits = 3;

Phase next_phase(uint8_t phase, uint8_t byte, bool digits_only) {
  if (byte >= '0' && byte <= '9') {
    if (phase <= kMinus) return byte == '0' ? kZero : kWhole;
    return phase == kZero ? kNone : phase == kWhole ? kWhole : phase <= kFraction ? kFraction : kExponent;
  }
  if (byte == '-' && phase == kStart) return kMinus;
  if (byte == '-' || byte == '+') return phase == kExponentMark ? kExponentSign : kNone;
  if (digits_only || (phase != kZero && phase != kWhole && phase != kFraction)) return kNone;
  return byte == 'e' || byte == 'E' ? kExponentMark : byte == '.' && phase != kFraction ? kPoint : kNone;
}

}  // namespace

// The magnitudes of the members of one sign that the notes do not exclude.
class NumberRule::Side {
 public:
  Side(const NumberRule& rule, bool negative, const TextSet& excluded) : set_(rule.magnitudes_[negative ? 1 : 0]) {
    if (!excluded.empty())
      taken_ = [&excluded, negative](const Decimal& each) {
        return excluded.contains((negative ? -each : each).text());
      };
  }

  bool has(const Decimal& number, bool is_digits_only) const {
    return set_.contains(number) && !(taken_ && taken_(number)) && (is_digits_only || set_.survives_rounding(number));
  }

  bool has_from(const Decimal& least) const { return set_.first_from(least, taken_).has_value(); }

  // `text` has no sign.
  bool can_complete(std::string_view text, Phase phase) const {
    if (phase == kMinus) return has_from({false, "1", kLeastExponent});
    if (phase >= kExponentMark) return can_complete_exponent(text);
    const Decimal start = Decimal::parse(text);
    if (phase == kZero && set_.digits_only) return has(start, true);
    const size_t point = std::min(text.find('.'), text.size());
    const Decimal end = start.plus_ten_to(point == text.size() ? 0 : -static_cast<int>(text.size() - point - 1));
    const bool is_scientific = point == 1 && text[0] != '0' && !set_.digits_only;
    // A model that wants 3.14159 where the step is 0.01 should stop at 3.14, and not have to add an exponent.
    if (has_scaled(start, end, 0, phase == kWhole ? kUnlimited : 0)) return true;
    if (!is_scientific ||
        !(has_scaled(start, end, kLeastExponent, -1) || (!set_.step && has_scaled(start, end, 1, kUnlimited)))) {
      return false;
    }
    // One that wants 9.5 where 1 is the most would add digits for ever, so beyond a double's it must end the number.
    return text.size() <= kMostMantissa || !can_complete_exponent(std::string(text.substr(0, text.size() - 1)) + "e");
  }

  // Where only the number of digits can still matter, all are written as 9, so that numbers share their states.
  void simplify(std::string& text, Phase phase) const {
    if (set_.high != NumberSet::greatest() || set_.only || !set_.non_factors.empty() || phase == kZero ||
        phase > kFraction)
      return;
    if (set_.digits_only) {
      Decimal number = Decimal::parse(text);
      number.negative = false;
      if (*set_.step != Decimal::parse("1") || number < set_.low) return;
      if (!set_.excluded.empty() && set_.excluded.back() >= number) return;
    } else if (set_.step || !set_.low.is_zero() || !set_.excluded.empty()) {
      return;
    }
    if (phase == kFraction) text.resize(text.find('.') + 2);
    if (phase == kFraction) text.back() = '9';
    if (phase == kWhole) std::fill(text.begin() + (text[0] == '-' ? 1 : 0), text.end(), '9');
  }

 private:
  // Whether there is a member from `start` up to `end`, both times ten to some power in the range.
  bool has_scaled(const Decimal& start, const Decimal& end, int power, int last_power) const {
    while (power <= last_power) {
      const std::optional<Decimal> first = set_.first_from(start.times_ten_to(power), taken_);
      if (!first) return false;
      if (*first < end.times_ten_to(power)) return true;
      power = std::max(power + 1, first->exponent - start.exponent);
    }
    return false;
  }

  bool can_complete_exponent(std::string_view text) const {
    const size_t mark = text.find_first_of("eE");
    const Decimal mantissa = Decimal::parse(text.substr(0, mark));
    const std::string_view written = text.substr(mark + 1);
    const std::string_view digits = written.substr(std::min(written.find_first_not_of("+-"), written.size()));
    if (digits.size() > kMostExponentDigits) return false;
    int first = 0;
    for (const char digit : digits) first = 10 * first + digit - '0';
    // Each further digit gives a run of powers, of which the bounds leave a part.
    const int least = set_.low.is_zero() ? (set_.step ? set_.step->exponent : 2 * kLeastExponent) : set_.low.exponent;
    for (int count = 1, length = static_cast<int>(digits.size()); length <= int{kMostExponentDigits};
         ++length, count *= 10) {
      for (int power = first * count; power < (first + 1) * count; ++power) {
        for (const int sign : {1, -1}) {
          if (!written.empty() && (written[0] == '-') != (sign < 0)) continue;
          const int exponent = mantissa.exponent + sign * power;
          if (!mantissa.is_zero() && (exponent < least || exponent > set_.high.exponent)) continue;
          if (has(mantissa.times_ten_to(sign * power), false)) return true;
        }
      }
    }
    return false;
  }

  const NumberSet& set_;
  NumberSet::Taken taken_;
};

NumberRule::NumberRule(const NumberSet& set) : magnitudes_{set.magnitudes(false), set.magnitudes(true)} {}

bool NumberRule::has_value(const SharedNotes& notes) const {
  return Side(*this, false, notes->excluded).has_from({}) || Side(*this, true, notes->excluded).has_from({});
}

void NumberRule::expand(const Frame& frame, Moves& moves) const {
  if (frame.phase == kStart && !frame.notes->excluded.empty() && !has_value(frame.notes)) return;
  moves.wait();
  if (frame.phase != kZero && frame.phase != kWhole && frame.phase != kFraction && frame.phase != kExponent) return;
  const Decimal number = Decimal::parse(frame.notes->text);
  if (!Side(*this, number.negative, frame.notes->excluded)
           .has(number.negative ? -number : number, frame.phase <= kWhole))
    return;
  moves.finish({.text = frame.notes->records ? std::optional(number.text()) : std::nullopt});
}

bool NumberRule::step(Frame& frame, uint8_t byte) const {
  const Phase phase = next_phase(frame.phase, byte, magnitudes_[0].digits_only);
  if (phase == kNone || (phase <= kFraction && frame.notes->text.size() >= kMostLength)) return false;
  Notes notes = *frame.notes;
  notes.text += static_cast<char>(byte);
  const bool negative = notes.text[0] == '-';
  const Side side(*this, negative, frame.notes->excluded);
  if (!side.can_complete(std::string_view(notes.text).substr(negative ? 1 : 0), phase)) return false;
  if (!notes.records && phase != kMinus) side.simplify(notes.text, phase);
  frame.notes = SharedNotes(std::move(notes));
  frame.phase = phase;
  return true;
}

}  // namespace lockstep::grammar
