#include "text/grammar/schema/value_graph.h"

#include <algorithm>
#include <memory>
#include <utility>

namespace lockstep::grammar {

ValueGraph::ValueGraph(Formulas& formulas, Term root, Budget& budget) : budget_(budget) {
  std::vector<Term> open = explore(formulas, root);
  // A schema may need itself, and then has no finite value. So a term has one only once that has been shown.
  std::reverse(open.begin(), open.end());
  const auto has_any = [this](const auto& layouts) {
    return std::any_of(layouts.begin(), layouts.end(), [this](const auto& layout) { return this->has_value(layout); });
  };
  const auto settle = [&](Term term) {
    budget_.spend(4);
    const Values& values = values_.at(term);
    return (values.keywords != 0 || !values.numbers.empty() || !values.strings.empty() || has_any(values.arrays) ||
            has_any(values.objects)) &&
           inhabited_.insert(term).second;
  };
  while (std::erase_if(open, settle) > 0) {
  }
  for (auto& entry : values_) prune(entry.second);
}

// Returns the terms, each after one that leads to it.
std::vector<Term> ValueGraph::explore(Formulas& formulas, Term root) {
  ShapeFinder finder(formulas, budget_);
  std::vector<Term> terms;
  const auto reach = [&](const std::vector<Option<Term>>& options) {
    for (const auto& option : options) {
      if (values_.try_emplace(option.value).second) terms.push_back(option.value);
    }
  };
  reach({{0, root}});
  for (size_t place = 0; place < terms.size(); ++place) {
    budget_.spend(64);
    const Shapes& shapes = finder.shapes(terms[place]);
    Values& values = values_.at(terms[place]);
    values.keywords = shapes.keywords;
    values.numbers = shapes.numbers;
    for (const StringShape& shape : shapes.strings) {
      if (!language(shape)->empty()) values.strings.push_back(shape);
    }
    for (const ArrayShape& shape : shapes.arrays) {
      for (const auto& options : values.arrays.emplace_back(lay_out(shape, formulas, budget_)).places) reach(options);
    }
    for (const ObjectShape& shape : shapes.objects) {
      for (const auto& member : values.objects.emplace_back(lay_out(shape, formulas, budget_)).members)
        reach(member.options);
    }
  }
  return terms;
}

SharedLanguage ValueGraph::language(const StringShape& shape) {
  SharedLanguage& known = languages_[{shape.dfa, shape.sizes.least, shape.sizes.most}];
  if (!known) known = std::make_shared<const TextLanguage>(shape, budget_);
  return known;
}

bool ValueGraph::has_value(const std::vector<Option<Term>>& options, uint8_t bits) {
  budget_.spend(2 * options.size());
  return std::any_of(options.begin(), options.end(), [&](const auto& option) {
    return (option.bits & bits) == bits && inhabited_.contains(option.value);
  });
}

bool ValueGraph::has_value(const ArrayLayout<Term>& layout) {
  std::vector<int> chances(layout.tallies.size());
  const int places = static_cast<int>(layout.places.size());
  for (int place = 0; place < std::min(places, layout.sizes.most); ++place) {
    if (!has_value(layout.places[place])) {
      if (place < layout.sizes.least) return false;
      break;
    }
    for (size_t bit = 0; bit < chances.size(); ++bit) {
      if (has_value(layout.places[place], 1 << bit))
        chances[bit] += place + 1 == places ? layout.sizes.most - place : 1;
    }
  }
  return std::equal(chances.begin(), chances.end(), layout.tallies.begin(),
                    [](int count, const SizeRange& tally) { return count >= tally.least; });
}

bool ValueGraph::has_value(const ObjectLayout<Term>& layout) {
  int64_t names = 0;
  uint8_t bits = 0;
  for (const auto& member : layout.members) {
    if (!has_value(member.options)) {
      if (member.required) return false;
      continue;
    }
    names += member.is_property ? 1 : kUnlimited;
    for (uint8_t bit = 1; bit <= layout.needed_bits; bit *= 2) bits |= has_value(member.options, bit) ? bit : 0;
  }
  return names >= layout.sizes.least && bits == layout.needed_bits;
}

void ValueGraph::prune(Values& values) {
  const auto lacks_value = [this](const auto& layout) { return !has_value(layout); };
  const auto prune_options = [this](std::vector<Option<Term>>& options) {
    std::erase_if(options, [this](const auto& option) { return !inhabited_.contains(option.value); });
  };
  std::erase_if(values.arrays, lacks_value);
  std::erase_if(values.objects, lacks_value);
  for (ArrayLayout<Term>& layout : values.arrays) {
    for (int place = 0; place < std::ssize(layout.places); ++place) {
      prune_options(layout.places[place]);
      if (layout.places[place].empty()) layout.sizes.most = std::min(layout.sizes.most, place);
    }
  }
  for (ObjectLayout<Term>& layout : values.objects) {
    bool lost_member = false;
    for (auto& member : layout.members) {
      prune_options(member.options);
      lost_member |= member.options.empty();
    }
    if (!lost_member) continue;
    const auto kept = [&](int label) { return layout.members[label - 1].options.empty() ? 0 : label; };
    layout.property_names = layout.property_names.relabelled(kept, budget_);
    layout.other_names = layout.other_names.relabelled(kept, budget_);
  }
}

}  // namespace lockstep::grammar
