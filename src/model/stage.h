#pragma once

#include <limits>

namespace lockstep {

// The consecutive layers that one device runs. The first stage also embeds the tokens, and the last has the LM head
// and the draft head. The default is the whole model.
struct Stage {
  static constexpr int kToTheEnd = std::numeric_limits<int>::max();

  int first_layer = 0;
  int end_layer = kToTheEnd;

  bool is_first() const { return first_layer == 0; }
  bool is_last() const { return end_layer == kToTheEnd; }
  bool holds(int layer) const { return layer >= first_layer && layer < end_layer; }
};

}  // namespace lockstep
