#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "text/grammar/budget.h"
#include "text/grammar/regular/dfa.h"
#include "text/grammar/schema/decimal.h"

namespace lockstep::grammar {

// A set of JSON types. The two booleans count as types, which leaves nothing more to say about them.
using Types = uint8_t;
inline constexpr Types kNull = 1;
inline constexpr Types kTrue = 2;
inline constexpr Types kFalse = 4;
inline constexpr Types kNumber = 8;
inline constexpr Types kString = 16;
inline constexpr Types kArray = 32;
inline constexpr Types kObject = 64;
inline constexpr Types kAllTypes = 127;

// A count that no reply reaches. Greater ones in a schema are read as this.
inline constexpr int kUnlimited = 1 << 30;

// A formula of a Formulas table, or its negation.
struct Term {
  int index() const { return code / 2; }
  bool negated() const { return code % 2 == 1; }
  Term operator!() const { return {code ^ 1}; }
  auto operator<=>(const Term&) const = default;

  int code = 0;
};

inline constexpr Term kAnything{0};
inline constexpr Term kNothing{1};

// A statement about a JSON value. Every keyword of every draft is put in these terms.
struct Formula {
  enum class Kind : uint8_t {
    kAll,        // every one of `parts` holds
    kSubschema,  // the same, for the keywords of one subschema
    kOne,        // exactly one of `parts` holds
    kTypes,      // its type is among `types`
    kUnknown,    // stands for a keyword that is ignored: neither it nor its negation rules anything out
    // Each of the others is about values of one type, which is in `types`, and holds for all other values.
    kSize,      // it has at least `count` characters, items or members
    kText,      // `dfa` matches it
    kPattern,   // it is a regular expression
    kInteger,   // it is whole
    kAtLeast,   // numbers[0]
    kAbove,     // numbers[0]
    kMultiple,  // of numbers[0]
    kAmong,     // `numbers`, which are sorted
    kItem,      // the item at `count`, if there is one, meets parts[0]
    kItems,     // all items from `count` on meet parts[0]
    kContains,  // at least `count` items meet parts[0]
    kUnique,    // no two items are equal
    kRequired,  // it has the member `name`
    kProperty,  // the member `name`, if there is one, meets parts[0]
    kMembers,   // all members whose names `dfa` matches meet parts[0]
    kNames,     // all names meet parts[0]
    kListed,    // always holds; says that the schema has a list of properties
  };

  Kind kind = Kind::kAll;
  Types types = kAllTypes;
  int count = 0;
  int name = 0;
  std::vector<Term> parts;
  SharedDfa dfa;
  std::vector<Decimal> numbers;
};

class Formulas {
 public:
  Formulas();

  // References stay valid while formulas are added.
  const Formula& operator[](Term term) const { return formulas_[term.index()]; }
  const std::string& name(int number) const { return *names_[number]; }

  Term add(Formula formula, Budget& budget);
  // A subschema may refer to itself, so its parts come after it has been added.
  void set_parts(Term subschema, std::vector<Term> parts) { formulas_[subschema.index()].parts = std::move(parts); }
  int name_number(std::string_view name);

  // The rest need every subschema to have its parts. They throw UsageError if one is defined by itself alone.
  // The types of which some value may meet the term, and those of which every value surely does.
  Types possible(Term term, int depth = 0);
  Types certain(Term term) { return kAllTypes & ~possible(!term); }
  Term simplified(Term term);
  // The same set of conjuncts always gives the same term, so a recursive schema has only finitely many.
  Term both(Term a, Term b, Budget& budget);

 private:
  struct Reach {
    enum : uint8_t { kNew, kOpen, kKnown } state = kNew;
    Types of_formula = 0;
    Types of_negation = 0;
    int height = 0;
  };

  Reach work_out_reach(const Formula& formula, int depth);

  std::deque<Formula> formulas_;
  std::vector<Reach> reaches_;
  std::map<std::string, int, std::less<>> name_numbers_;
  std::vector<const std::string*> names_;
  std::map<std::vector<Term>, Term> conjunctions_;
  std::map<Term, const std::vector<Term>*> conjuncts_;
};

}  // namespace lockstep::grammar
