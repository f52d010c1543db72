#include "text/grammar/schema/layout.h"

#include <algorithm>
#include <map>
#include <string_view>
#include <utility>

namespace lockstep::grammar {
namespace {

// Doubles the options: each either meets `term` and sets the bit, or meets `otherwise`.
void fork(std::vector<Option<Term>>& options, size_t bit, Term term, Term otherwise, Formulas& formulas,
          Budget& budget) {
  for (size_t i = options.size(); i-- > 0;) {
    options.push_back(
        {static_cast<uint8_t>(options[i].bits | 1U << bit), formulas.both(options[i].value, term, budget)});
    options[i].value = formulas.both(options[i].value, otherwise, budget);
  }
}

}  // namespace

ArrayLayout<Term> lay_out(const ArrayShape& shape, Formulas& formulas, Budget& budget) {
  ArrayLayout<Term> layout{.sizes = shape.sizes, .unique = shape.unique};
  int last = static_cast<int>(shape.prefix.size());
  for (const auto& tally : shape.tallies) {
    last = std::max(last, tally.from);
    layout.tallies.push_back(tally.sizes);
  }
  for (int place = 0; place <= last; ++place) {
    budget.spend(16);
    auto& options = layout.places.emplace_back(1, Option<Term>{0, shape.item(place)});
    for (size_t bit = 0; bit < shape.tallies.size(); ++bit) {
      const auto& [from, term, sizes] = shape.tallies[bit];
      if (place >= from) fork(options, bit, term, sizes.most == kUnlimited ? kAnything : !term, formulas, budget);
    }
  }
  return layout;
}

ObjectLayout<Term> lay_out(const ObjectShape& shape, Formulas& formulas, Budget& budget) {
  ObjectLayout<Term> layout{.sizes = shape.sizes,
                            .needed_bits = static_cast<uint8_t>((1U << shape.some_members.size()) - 1),
                            .only_lists = shape.listed && shape.all_members.empty() && shape.some_members.empty()};
  std::vector<std::string_view> names;
  for (const auto& [number, value, required] : shape.properties) {
    const std::string& name = formulas.name(number);
    budget.spend(24 + name.size());
    names.push_back(name);
    layout.members.push_back({true, required, name, {{0, value}}});
    for (size_t bit = 0; bit < shape.some_members.size(); ++bit) {
      const auto& some = shape.some_members[bit];
      if (some.names->matches(name)) fork(layout.members.back().options, bit, some.value, kAnything, formulas, budget);
    }
  }
  layout.property_names = Dfa::of_words(names, budget);

  std::vector<std::vector<Option<Term>>> groups = {{{0, kAnything}}};
  Dfa others = difference(*any_text(), layout.property_names, budget);
  const auto divide = [&](const Dfa& by, const auto& change) {
    std::map<std::pair<int, bool>, int> labels;
    const auto before = std::exchange(groups, {});
    const auto label = [&](int group, int matched) {
      if (group == 0) return 0;
      const auto [place, is_new] = labels.try_emplace({group, matched != 0});
      if (!is_new) return place->second;
      std::vector<Option<Term>> options = before[group - 1];
      if (matched != 0) change(options);
      if (std::all_of(options.begin(), options.end(), [](const auto& each) { return each.value == kNothing; }))
        return 0;
      groups.push_back(std::move(options));
      return place->second = static_cast<int>(groups.size());
    };
    others = combine(others, by, label, budget);
  };
  for (const auto& all : shape.all_members) {
    divide(*all.names, [&](auto& options) { options[0].value = formulas.both(options[0].value, all.value, budget); });
  }
  for (size_t bit = 0; bit < shape.some_members.size(); ++bit) {
    const auto& some = shape.some_members[bit];
    divide(*some.names, [&](auto& options) { fork(options, bit, some.value, kAnything, formulas, budget); });
  }
  layout.other_names = others.relabelled([&](int group) { return group + static_cast<int>(names.size()); }, budget);
  for (auto& options : groups) layout.members.push_back({.options = std::move(options)});
  return layout;
}

}  // namespace lockstep::grammar
