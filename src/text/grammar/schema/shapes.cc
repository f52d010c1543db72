// The logic of shapes: and, or, not and exactly one. shape_limits.cc has what each keyword does to a shape.
#include "text/grammar/schema/shapes.h"

#include <algorithm>
#include <iterator>
#include <set>
#include <type_traits>

namespace lockstep::grammar {
namespace {

using Kind = Formula::Kind;

// A product of unions may have this many shapes, or as many as its widest union.
constexpr size_t kMostShapes = 64;
// The work for keeping the branches of one `oneOf` apart, which grows with the square of their number.
constexpr int64_t kMostExclusionWork = Budget::kLimit / 16;
constexpr int kMostDepth = 400;

// Null, true and false have no inner structure.
template <Types kType>
struct Keyword {
  bool operator==(const Keyword&) const = default;
};

template <Types kType>
constexpr Types type_of(const Keyword<kType>&) {
  return kType;
}
constexpr Types type_of(const NumberSet&) { return kNumber; }
constexpr Types type_of(const StringShape&) { return kString; }
constexpr Types type_of(const ArrayShape&) { return kArray; }
constexpr Types type_of(const ObjectShape&) { return kObject; }

size_t cost_of(const auto&) { return 8; }
size_t cost_of(const NumberSet& shape) { return 8 * shape.size(); }
size_t cost_of(const ArrayShape& shape) { return 12 + shape.prefix.size(); }
size_t cost_of(const ObjectShape& shape) { return 16 + 2 * (shape.properties.size() + shape.all_members.size()); }

std::vector<Term> negations(std::vector<Term> terms) {
  for (Term& term : terms) term = !term;
  return terms;
}

template <class Shape>
void append(std::vector<Shape>& to, std::vector<Shape>&& more) {
  std::move(more.begin(), more.end(), std::back_inserter(to));
}

}  // namespace

template <class Shape>
void ShapeFinder::expand(Term term, Shape shape, std::vector<Shape>& found) {
  budget_.spend(cost_of(shape));
  if ((formulas_.possible(term) & type_of(shape)) == 0) return;
  const Formula& formula = formulas_[term];
  ++depth_;
  if ((formulas_.certain(term) & type_of(shape)) != 0) {
    found.push_back(std::move(shape));
  } else if (formula.kind == Kind::kOne) {
    term.negated() ? expand_not_one(formula.parts, shape, found) : expand_one(formula.parts, shape, found);
  } else if (formula.kind > Kind::kOne || !term.negated()) {
    expand_all({term}, std::move(shape), found);
  } else {
    // A shape that the subschema does not touch stays whole. Taking each keyword in turn would cut it to pieces.
    std::vector<Shape> overlap;
    if (formula.kind == Kind::kSubschema) expand(!term, shape, overlap);
    if (formula.kind == Kind::kSubschema && overlap.empty()) {
      found.push_back(std::move(shape));
    } else {
      expand_any(negations(formula.parts), shape, found);
    }
  }
  --depth_;
}

template <class Shape>
void ShapeFinder::expand_all(const std::vector<Term>& terms, Shape shape, std::vector<Shape>& found) {
  const Types type = type_of(shape);
  const auto is_possible = [&](Term term) { return (formulas_.possible(term) & type) != 0; };
  std::vector<Term> pending(terms.rbegin(), terms.rend());
  std::set<Term> visited;
  std::vector<Term> unions;  // They come last, when the other terms can rule out most of their branches.
  while (!pending.empty()) {
    const Term term = pending.back();
    pending.pop_back();
    const Formula& formula = formulas_[term];
    budget_.spend(3 + formula.parts.size());
    if (!is_possible(term)) return;
    if (!is_possible(!term) || formula.kind == Kind::kUnknown || !visited.insert(term).second) continue;
    if (formula.kind > Kind::kOne) {
      if constexpr (!std::is_empty_v<Shape>) restrict(shape, formula, term.negated());
    } else if (formula.kind != Kind::kOne && !term.negated()) {
      pending.insert(pending.end(), formula.parts.rbegin(), formula.parts.rend());
    } else {
      std::vector<Term> branches = negations(formula.parts);
      std::erase_if(branches, std::not_fn(is_possible));
      formula.kind != Kind::kOne&& branches.size() == 1 ? pending.push_back(branches[0]) : unions.push_back(term);
    }
  }
  if constexpr (!std::is_empty_v<Shape>) {
    if (is_empty(shape)) return;
  }
  std::vector<Shape> shapes = {std::move(shape)};
  for (const Term term : unions) narrow(term, shapes);
  append(found, std::move(shapes));
}

template <class Shape>
void ShapeFinder::narrow(Term term, std::vector<Shape>& shapes) {
  std::vector<Shape> narrowed;
  for (const Shape& shape : shapes) {
    expand(term, shape, narrowed);
    if (shapes.size() > 1 && narrowed.size() > std::max(kMostShapes, shapes.size())) return;
  }
  shapes = std::move(narrowed);
}

template <class Shape>
void ShapeFinder::expand_any(const std::vector<Term>& terms, const Shape& shape, std::vector<Shape>& found) {
  std::vector<Shape> parts;
  for (const Term term : terms) {
    const size_t before = parts.size();
    expand(term, shape, parts);
    if (std::find(parts.begin() + before, parts.end(), shape) != parts.end()) return found.push_back(shape);
  }
  append(found, std::move(parts));
}

template <class Shape>
void ShapeFinder::expand_one(const std::vector<Term>& terms, const Shape& shape, std::vector<Shape>& found) {
  std::vector<std::vector<Shape>> branches(terms.size());
  std::vector<size_t> open;
  for (size_t branch = 0; branch < terms.size(); ++branch) {
    expand(terms[branch], shape, branches[branch]);
    if (!branches[branch].empty()) open.push_back(branch);
  }
  const int64_t began = budget_.spent();
  size_t total = 0;
  for (const size_t branch : open) {
    for (const size_t other : open) {
      if (budget_.spent() - began > kMostExclusionWork || total > 4 * kMostShapes + terms.size()) break;
      if (other != branch) narrow(!terms[other], branches[branch]);
    }
    total += branches[branch].size();
    append(found, std::move(branches[branch]));
  }
}

template <class Shape>
void ShapeFinder::expand_not_one(const std::vector<Term>& terms, const Shape& shape, std::vector<Shape>& found) {
  expand_all(negations(terms), shape, found);
  for (size_t first = 0; first < terms.size(); ++first) {
    std::vector<Shape> meeting;
    expand(terms[first], shape, meeting);
    for (const Shape& each : meeting) expand_any({terms.begin() + first + 1, terms.end()}, each, found);
  }
}

const Shapes& ShapeFinder::shapes(Term term) {
  std::optional<Shapes>& known = shapes_[term];
  if (known) return *known;
  Shapes found;
  const auto add_keyword = [&](auto keyword) {
    std::vector<decltype(keyword)> kept;
    expand(term, keyword, kept);
    if (!kept.empty()) found.keywords |= type_of(keyword);
  };
  add_keyword(Keyword<kNull>());
  add_keyword(Keyword<kTrue>());
  add_keyword(Keyword<kFalse>());
  if ((formulas_.possible(term) & kNumber) != 0) expand(term, NumberSet(), found.numbers);
  expand(term, StringShape(), found.strings);
  expand(term, ArrayShape(), found.arrays);
  expand(term, ObjectShape(), found.objects);
  return known.emplace(std::move(found));
}

bool ShapeFinder::is_empty(Term term) {
  budget_.spend(2);
  if (formulas_.possible(term) == 0) return true;
  const auto known = shapes_.find(term);
  if (formulas_.certain(term) != 0 || (known == shapes_.end() ? depth_ > kMostDepth : !known->second)) return false;
  const Shapes& found = shapes(term);
  return found.keywords == 0 && found.numbers.empty() && found.strings.empty() && found.arrays.empty() &&
         found.objects.empty();
}

SharedDfa ShapeFinder::names_that_fail(Term term) {
  if (const auto known = failing_names_.find(term); known != failing_names_.end()) return known->second;
  std::vector<StringShape> allowed;
  expand(term, StringShape(), allowed);
  Dfa failing = *any_text();
  for (const auto& [sizes, dfa] : allowed) {
    const Dfa lengths = Dfa::of_lengths(sizes.least, sizes.most == kUnlimited ? -1 : sizes.most, budget_);
    failing = difference(failing, intersection(*dfa, lengths, budget_), budget_);
  }
  return failing_names_[term] = std::make_shared<const Dfa>(std::move(failing));
}

}  // namespace lockstep::grammar
