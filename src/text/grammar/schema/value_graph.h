#pragma once

#include <map>
#include <set>
#include <tuple>
#include <vector>

#include "text/grammar/schema/layout.h"
#include "text/grammar/schema/text_language.h"

namespace lockstep::grammar {

// The values that meet a term. None of these is empty, and no option of a layout lacks a value.
struct Values {
  bool empty() const {
    return keywords == 0 && numbers.empty() && strings.empty() && arrays.empty() && objects.empty();
  }

  Types keywords = 0;
  std::vector<NumberSet> numbers;
  std::vector<StringShape> strings;
  std::vector<ArrayLayout<Term>> arrays;
  std::vector<ObjectLayout<Term>> objects;
};

// The values of a schema's root, and of every term that an item or a member within them must meet.
class ValueGraph {
 public:
  ValueGraph(Formulas& formulas, Term root, Budget& budget);

  const Values& operator[](Term term) const { return values_.at(term); }
  SharedLanguage language(const StringShape& shape);

 private:
  std::vector<Term> explore(Formulas& formulas, Term root);
  bool has_value(const std::vector<Option<Term>>& options, uint8_t bits = 0);
  // These go by the terms that are known to have a value so far.
  bool has_value(const ArrayLayout<Term>& layout);
  bool has_value(const ObjectLayout<Term>& layout);
  void prune(Values& values);

  Budget& budget_;
  std::map<Term, Values> values_;
  std::set<Term> inhabited_;
  std::map<std::tuple<SharedDfa, int, int>, SharedLanguage> languages_;
};

}  // namespace lockstep::grammar
