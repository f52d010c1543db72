// What each formula about one type, and its negation, does to a shape of that type.
#include <algorithm>

#include "text/grammar/schema/shapes.h"

namespace lockstep::grammar {
namespace {

using Kind = Formula::Kind;

void restrict_size(SizeRange& sizes, int count, bool negated) {
  if (negated) {
    sizes.most = std::min(sizes.most, count - 1);
  } else {
    sizes.least = std::max(sizes.least, count);
  }
}

template <class Value>
void add_once(std::vector<Value>& values, const Value& value, size_t most = SIZE_MAX) {
  if (values.size() < most && std::find(values.begin(), values.end(), value) == values.end()) values.push_back(value);
}

}  // namespace

void ShapeFinder::restrict(NumberSet& shape, const Formula& formula, bool negated) {
  budget_.spend(40 + 4 * (shape.size() + formula.numbers.size()));
  const bool inclusive = (formula.kind == Kind::kAtLeast) != negated;
  if (formula.kind == Kind::kAmong) {
    negated ? shape.remove(formula.numbers) : shape.keep_only(formula.numbers);
  } else if (formula.kind == Kind::kAtLeast || formula.kind == Kind::kAbove) {
    negated ? shape.keep_up_to(formula.numbers[0], inclusive) : shape.keep_from(formula.numbers[0], inclusive);
  } else {
    const Decimal factor = formula.kind == Kind::kInteger ? Decimal::parse("1") : formula.numbers[0];
    negated ? add_once(shape.non_factors, factor) : shape.keep_multiples(factor);
    shape.digits_only |= formula.kind == Kind::kInteger && !negated;
  }
}

bool ShapeFinder::is_empty(const NumberSet& shape) {
  budget_.spend((shape.step ? 40 : 4) * shape.size());
  // Starting at 0 keeps the arithmetic small.
  return !shape.first_from({}) && !shape.magnitudes(true).first_from({});
}

void ShapeFinder::restrict(StringShape& shape, const Formula& formula, bool negated) {
  if (formula.kind == Kind::kSize) return restrict_size(shape.sizes, formula.count, negated);
  if (formula.kind == Kind::kPattern) return;
  if (shape.dfa == any_text() && !negated) shape.dfa = formula.dfa;
  if (shape.dfa == formula.dfa && !negated) return;
  SharedDfa& product = products_[{shape.dfa, formula.dfa, negated}];
  if (!product)
    product = std::make_shared<const Dfa>((negated ? difference : intersection)(*shape.dfa, *formula.dfa, budget_));
  shape.dfa = product;
}

bool ShapeFinder::is_empty(const StringShape& shape) {
  return shape.sizes.least > shape.sizes.most || shape.dfa->empty();
}

void ShapeFinder::restrict_items(ArrayShape& shape, int from, int to, Term term) {
  shape.prefix.resize(std::max<size_t>(shape.prefix.size(), to == kUnlimited ? from : to), shape.rest);
  for (int place = from; place < std::min<int>(to, static_cast<int>(shape.prefix.size())); ++place) {
    shape.prefix[place] = formulas_.both(shape.prefix[place], term, budget_);
  }
  if (to == kUnlimited) shape.rest = formulas_.both(shape.rest, term, budget_);
}

void ShapeFinder::restrict(ArrayShape& shape, const Formula& formula, bool negated) {
  const int count = formula.count;
  if (formula.kind == Kind::kSize) return restrict_size(shape.sizes, count, negated);
  if (formula.kind == Kind::kUnique) {
    (negated ? shape.repeats : shape.unique) = true;
    if (negated) restrict_size(shape.sizes, 2, false);
    return;
  }
  const Term term = formula.parts[0];
  if (formula.kind == Kind::kItem) {
    if (negated) restrict_size(shape.sizes, count + 1, false);
    restrict_items(shape, count, count + 1, negated ? !term : term);
  } else if (formula.kind == Kind::kItems) {
    if (!negated) return restrict_items(shape, count, kUnlimited, term);
    restrict_size(shape.sizes, count + 1, false);
    add_once(shape.tallies, {count, !term, {.least = 1}}, kMostTallies);
  } else if (negated && count <= 1) {
    if (count == 0) restrict_size(shape.sizes, 0, true);
    restrict_items(shape, 0, kUnlimited, !term);
  } else if (count > 0 && count <= kMostTallied) {
    if (!negated) restrict_size(shape.sizes, count, false);
    auto same = std::find_if(shape.tallies.begin(), shape.tallies.end(),
                             [&](const auto& tally) { return tally.from == 0 && tally.term == term; });
    if (same == shape.tallies.end() && shape.tallies.size() == kMostTallies) return;
    restrict_size((same == shape.tallies.end() ? shape.tallies.emplace_back(ArrayShape::Tally{0, term}) : *same).sizes,
                  count, negated);
  }
}

bool ShapeFinder::is_empty(const ArrayShape& shape) {
  if (shape.sizes.least > shape.sizes.most || (shape.unique && shape.repeats)) return true;
  for (int place = 0; place < shape.sizes.least && place <= std::ssize(shape.prefix); ++place) {
    if (is_empty(shape.item(place))) return true;
  }
  return std::any_of(shape.tallies.begin(), shape.tallies.end(), [&](const ArrayShape::Tally& tally) {
    return tally.sizes.least > tally.sizes.most || (tally.sizes.least > 0 && tally.from >= std::ssize(shape.prefix) &&
                                                    is_empty(formulas_.both(shape.rest, tally.term, budget_)));
  });
}

ObjectShape::Property& ShapeFinder::property(ObjectShape& shape, int name) {
  const auto place = std::partition_point(shape.properties.begin(), shape.properties.end(),
                                          [name](const auto& property) { return property.name < name; });
  if (place != shape.properties.end() && place->name == name) return *place;
  budget_.spend((shape.properties.end() - place) / 16 + shape.all_members.size() * (1 + formulas_.name(name).size()));
  Term value = kAnything;
  for (const auto& members : shape.all_members) {
    if (members.names->matches(formulas_.name(name))) value = formulas_.both(value, members.value, budget_);
  }
  return *shape.properties.insert(place, {name, value});
}

void ShapeFinder::restrict_members(ObjectShape& shape, const ObjectShape::Members& members, bool some) {
  if (some) {
    const bool is_possible = !members.names->empty() && !is_empty(members.value);
    restrict_size(shape.sizes, is_possible ? 1 : 0, !is_possible);
    return add_once(shape.some_members, members, kMostTallies);
  }
  add_once(shape.all_members, members);
  for (ObjectShape::Property& each : shape.properties) {
    budget_.spend(1 + formulas_.name(each.name).size());
    if (members.names->matches(formulas_.name(each.name)))
      each.value = formulas_.both(each.value, members.value, budget_);
  }
}

void ShapeFinder::restrict(ObjectShape& shape, const Formula& formula, bool negated) {
  if (formula.kind == Kind::kSize) return restrict_size(shape.sizes, formula.count, negated);
  if (formula.kind == Kind::kListed) {
    shape.listed = true;
    if (negated) restrict_size(shape.sizes, 0, true);
  } else if (formula.kind == Kind::kNames) {
    restrict_members(shape, {names_that_fail(formula.parts[0]), negated ? kAnything : kNothing}, negated);
  } else if (formula.kind == Kind::kMembers) {
    restrict_members(shape, {formula.dfa, negated ? !formula.parts[0] : formula.parts[0]}, negated);
  } else {
    ObjectShape::Property& named = property(shape, formula.name);
    named.required |= (formula.kind == Kind::kRequired) != negated;
    named.value = formulas_.both(named.value, negated ? !formula.parts[0] : formula.parts[0], budget_);
  }
}

bool ShapeFinder::is_empty(const ObjectShape& shape) {
  int required = 0;
  for (const ObjectShape::Property& each : shape.properties) {
    if (each.required && is_empty(each.value)) return true;
    required += each.required ? 1 : 0;
  }
  return std::max(required, shape.sizes.least) > shape.sizes.most;
}

}  // namespace lockstep::grammar
