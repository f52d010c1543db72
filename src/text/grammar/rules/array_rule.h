#pragma once

#include <cstdint>
#include <vector>

#include "text/grammar/matcher/rule.h"
#include "text/grammar/schema/layout.h"

namespace lockstep::grammar {

// The punctuation of a container. Null stands for none.
struct Punctuation {
  const Rule* open = nullptr;
  const Rule* separator = nullptr;
  const Rule* close = nullptr;
  const Rule* close_empty = nullptr;   // takes no whitespace, since `open` has taken its share
  const Rule* before_value = nullptr;  // in an object, after the name
};

class ArrayRule final : public Rule {
 public:
  // Every option of the layout has a value, and every place before `sizes.most` an option.
  ArrayRule(ArrayLayout<const Rule*> layout, Punctuation punctuation);

  void expand(const Frame& frame, Moves& moves) const override;
  void resume(Frame& frame, const Result& result) const override;

 private:
  const std::vector<Option<const Rule*>>& options_at(int place) const;
  // The frame after an item of this option. Its rule is null if the array could then not be completed.
  Frame after_item(const Frame& frame, uint8_t bits) const;
  SharedNotes item_notes(const Frame& frame) const;
  bool can_close(const Frame& frame) const;
  bool can_add(const Frame& frame) const;

  ArrayLayout<const Rule*> layout_;
  Punctuation punctuation_;
  int most_counted_;                       // beyond which the number of items no longer matters
  std::vector<std::vector<int>> chances_;  // [tally][place]: the items from there on that could count
};

}  // namespace lockstep::grammar
