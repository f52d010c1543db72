#include "text/grammar/schema/formula.h"

#include <algorithm>
#include <utility>

namespace lockstep::grammar {
namespace {

using Kind = Formula::Kind;

// Of formulas about one and the same value. It bounds the recursion of everything that reads them.
constexpr int kMostHeight = 300;

[[noreturn]] void refuse_height() { fail<UsageError>("its references and combinations nest too deeply"); }

}  // namespace

Formulas::Formulas() : formulas_(1), reaches_(1) {}

Term Formulas::add(Formula formula, Budget& budget) {
  budget.spend(24 + formula.parts.size() + 8 * formula.numbers.size());
  formulas_.push_back(std::move(formula));
  reaches_.emplace_back();
  return {2 * (static_cast<int>(formulas_.size()) - 1)};
}

int Formulas::name_number(std::string_view name) {
  const auto [place, is_new] = name_numbers_.emplace(name, names_.size());
  if (is_new) names_.push_back(&place->first);
  return place->second;
}

Formulas::Reach Formulas::work_out_reach(const Formula& formula, int depth) {
  if (formula.kind == Kind::kTypes)
    return {Reach::kKnown, formula.types, static_cast<Types>(kAllTypes & ~formula.types)};
  if (formula.kind > Kind::kTypes) return {Reach::kKnown, kAllTypes, formula.types};
  Types all = kAllTypes;
  Types one = 0;
  Types two = 0;
  Types one_fails = 0;
  Types all_fail = kAllTypes;
  int height = 0;
  for (const Term part : formula.parts) {
    const Types holds = possible(part, depth + 1);
    const Types fails = possible(!part, depth + 1);
    all &= holds;
    two |= one & holds;
    one |= holds;
    one_fails |= fails;
    all_fail &= fails;
    height = std::max(height, reaches_[part.index()].height + 1);
  }
  if (height > kMostHeight) refuse_height();
  if (formula.kind == Kind::kOne) return {Reach::kKnown, one, static_cast<Types>(all_fail | two), height};
  return {Reach::kKnown, all, one_fails, height};
}

Types Formulas::possible(Term term, int depth) {
  Reach& reach = reaches_[term.index()];
  if (reach.state == Reach::kOpen)
    fail<UsageError>("a '$ref' leads back to itself without entering an item or a member");
  if (reach.state == Reach::kNew) {
    if (depth > kMostHeight) refuse_height();
    reach.state = Reach::kOpen;
    reach = work_out_reach((*this)[term], depth);
  }
  return term.negated() ? reach.of_negation : reach.of_formula;
}

Term Formulas::simplified(Term term) {
  if (possible(term) == 0) return kNothing;
  if (possible(!term) == 0) return kAnything;
  while ((*this)[term].kind <= Kind::kSubschema && (*this)[term].parts.size() == 1) {
    const Term part = (*this)[term].parts[0];
    term = term.negated() ? !part : part;
  }
  return term;
}

Term Formulas::both(Term a, Term b, Budget& budget) {
  a = simplified(a);
  b = simplified(b);
  if (a == kAnything || a == b) return b;
  if (b == kAnything) return a;
  if ((possible(a) & possible(b)) == 0) return kNothing;
  std::vector<Term> parts;
  for (const Term term : {a, b}) {
    const auto found = conjuncts_.find(term);
    if (found == conjuncts_.end()) {
      parts.push_back(term);
    } else {
      parts.insert(parts.end(), found->second->begin(), found->second->end());
    }
  }
  budget.spend(8 + 2 * parts.size());
  std::sort(parts.begin(), parts.end());
  parts.erase(std::unique(parts.begin(), parts.end()), parts.end());
  if (std::adjacent_find(parts.begin(), parts.end(), [](Term x, Term y) { return x == !y; }) != parts.end()) {
    return kNothing;
  }
  const auto [place, is_new] = conjunctions_.try_emplace(parts);
  if (is_new) {
    place->second = add({.parts = std::move(parts)}, budget);
    conjuncts_.emplace(place->second, &place->first);
  }
  return place->second;
}

}  // namespace lockstep::grammar
