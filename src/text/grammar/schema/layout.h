// What may come at each place in an array or an object, with one term for every choice that the writer can make.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "text/grammar/schema/shapes.h"

namespace lockstep::grammar {

// A value that counts for the tallies, or stands for the `some_members`, whose bits are set.
template <class Value>
struct Option {
  uint8_t bits = 0;
  Value value;
};

template <class Value>
struct ArrayLayout {
  SizeRange sizes;
  std::vector<std::vector<Option<Value>>> places;  // the last stands for all later ones too
  std::vector<SizeRange> tallies;
  bool unique = false;
};

template <class Value>
struct ObjectLayout {
  // A property, or all the other names of which the schema says the same.
  struct Member {
    bool is_property = false;
    bool required = false;
    std::string name;
    std::vector<Option<Value>> options;
  };

  SizeRange sizes;
  std::vector<Member> members;
  uint8_t needed_bits = 0;
  Dfa property_names;  // A name's label is its place among the members, plus 1.
  Dfa other_names;
  bool only_lists = false;  // The schema lists properties, and says nothing of other names.
};

// For each place of the layout, how many items from there on could count for a tally.
template <class Value>
std::vector<int> count_chances(const ArrayLayout<Value>& layout, size_t bit) {
  const int last = static_cast<int>(layout.places.size()) - 1;
  std::vector<int> chances(last + 2);
  for (int place = last; place >= 0; --place) {
    chances[place] = chances[place + 1];
    for (const auto& option : layout.places[place]) {
      if ((option.bits >> bit & 1) == 0 || place >= layout.sizes.most) continue;
      chances[place] = chances[place + 1] + (place == last ? layout.sizes.most - place : 1);
    }
  }
  chances.pop_back();
  return chances;
}

ArrayLayout<Term> lay_out(const ArrayShape& shape, Formulas& formulas, Budget& budget);
ObjectLayout<Term> lay_out(const ObjectShape& shape, Formulas& formulas, Budget& budget);

}  // namespace lockstep::grammar
