#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "text/grammar/matcher/rule.h"
#include "text/grammar/schema/number_set.h"

namespace lockstep::grammar {

// A JSON number of a set. Digits are taken only if they can lead to a member as they stand, or in scientific notation
// with one digit before the point. Otherwise any digits would do, and a model that wanted 500 where 10 is the most
// would have to go on with 500e-2.
class NumberRule final : public Rule {
 public:
  explicit NumberRule(const NumberSet& set);

  void expand(const Frame& frame, Moves& moves) const override;
  bool step(Frame& frame, uint8_t byte) const override;
  bool has_value(const SharedNotes& notes) const override;

 private:
  class Side;

  std::array<NumberSet, 2> magnitudes_;  // of the positive members, and of the negative ones
};

}  // namespace lockstep::grammar
