// A formula as a union of shapes, each of which a rule can write from left to right without meeting a dead end.
#pragma once

#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "text/grammar/schema/formula.h"
#include "text/grammar/schema/number_set.h"

namespace lockstep::grammar {

// Of an array's tallies, and of an object's `some_members`. Further ones are left to the check of the whole reply.
inline constexpr size_t kMostTallies = 3;
inline constexpr int kMostTallied = 1000;

struct SizeRange {
  int least = 0;
  int most = kUnlimited;
  bool operator==(const SizeRange&) const = default;
};

struct StringShape {
  SizeRange sizes;
  SharedDfa dfa = any_text();
  bool operator==(const StringShape&) const = default;
};

struct ArrayShape {
  // How many of the items from `from` on meet the term.
  struct Tally {
    int from = 0;
    Term term;
    SizeRange sizes;
    bool operator==(const Tally&) const = default;
  };

  Term item(int place) const { return place < std::ssize(prefix) ? prefix[place] : rest; }

  SizeRange sizes;
  std::vector<Term> prefix;
  Term rest;
  std::vector<Tally> tallies;
  bool unique = false;
  bool repeats = false;  // serves only to rule out `unique`
  bool operator==(const ArrayShape&) const = default;
};

struct ObjectShape {
  struct Property {
    int name = 0;
    Term value;  // includes what `all_members` says of this name
    bool required = false;
    bool operator==(const Property&) const = default;
  };
  struct Members {
    SharedDfa names;
    Term value;
    bool operator==(const Members&) const = default;
  };

  SizeRange sizes;
  std::vector<Property> properties;   // by name
  std::vector<Members> all_members;   // every member with such a name has such a value
  std::vector<Members> some_members;  // at least one member has such a name and such a value
  bool listed = false;
  bool operator==(const ObjectShape&) const = default;
};

struct Shapes {
  Types keywords = 0;  // of null, true and false
  std::vector<NumberSet> numbers;
  std::vector<StringShape> strings;
  std::vector<ArrayShape> arrays;
  std::vector<ObjectShape> objects;
};

// The shapes are exact while there are few. Where a part of a formula would multiply them further it is left out, and
// so are the format `regex` and the repeated item that a negated `uniqueItems` asks for: only the check of the whole
// reply sees those.
class ShapeFinder {
 public:
  ShapeFinder(Formulas& formulas, Budget& budget) : formulas_(formulas), budget_(budget) {}

  const Shapes& shapes(Term term);

 private:
  // These add to `found` the parts of `shape` that meet the term or terms.
  template <class Shape>
  void expand(Term term, Shape shape, std::vector<Shape>& found);
  template <class Shape>
  void expand_all(const std::vector<Term>& terms, Shape shape, std::vector<Shape>& found);
  template <class Shape>
  void expand_any(const std::vector<Term>& terms, const Shape& shape, std::vector<Shape>& found);
  template <class Shape>
  void expand_one(const std::vector<Term>& terms, const Shape& shape, std::vector<Shape>& found);
  template <class Shape>
  void expand_not_one(const std::vector<Term>& terms, const Shape& shape, std::vector<Shape>& found);
  // Changes nothing if that would make too many.
  template <class Shape>
  void narrow(Term term, std::vector<Shape>& shapes);

  // Each applies a formula about the shape's own type.
  void restrict(NumberSet& shape, const Formula& formula, bool negated);
  void restrict(StringShape& shape, const Formula& formula, bool negated);
  void restrict(ArrayShape& shape, const Formula& formula, bool negated);
  void restrict(ObjectShape& shape, const Formula& formula, bool negated);
  void restrict_items(ArrayShape& shape, int from, int to, Term term);
  void restrict_members(ObjectShape& shape, const ObjectShape::Members& members, bool some);
  ObjectShape::Property& property(ObjectShape& shape, int name);
  SharedDfa names_that_fail(Term term);

  // False may also mean that it takes more work to tell.
  bool is_empty(Term term);
  bool is_empty(const NumberSet& shape);
  bool is_empty(const StringShape& shape);
  bool is_empty(const ArrayShape& shape);
  bool is_empty(const ObjectShape& shape);

  Formulas& formulas_;
  Budget& budget_;
  std::map<Term, std::optional<Shapes>> shapes_;  // nothing while they are being found
  std::map<std::tuple<SharedDfa, SharedDfa, bool>, SharedDfa> products_;
  std::map<Term, SharedDfa> failing_names_;
  int depth_ = 0;
};

}  // namespace lockstep::grammar
