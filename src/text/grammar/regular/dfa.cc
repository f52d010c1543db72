#include "text/grammar/regular/dfa.h"

#include <algorithm>
#include <map>
#include <unordered_map>
#include <utility>

#include "base/utf8.h"

namespace lockstep::grammar {
namespace {

constexpr size_t kStateCost = 16;
constexpr size_t kEdgeCost = 3;

// The target for `c`, and through `last` how far it holds. Moves `edges` on, so `c` must not go back.
int follow(std::span<const Dfa::Edge>& edges, char32_t c, char32_t& last) {
  while (!edges.empty() && edges[0].last < c) edges = edges.subspan(1);
  if (edges.empty()) return Dfa::kDead;
  const bool inside = edges[0].first <= c;
  last = std::min<char32_t>(last, inside ? edges[0].last : edges[0].first - 1);
  return inside ? edges[0].target : Dfa::kDead;
}

// `needs_a` and `needs_b` say that no label is possible once that automaton has died.
Dfa product(const Dfa& a, const Dfa& b, bool needs_a, bool needs_b, const std::function<int(int, int)>& label,
            Budget& budget) {
  std::vector<std::pair<int, int>> pairs;
  std::unordered_map<int64_t, int> numbers;
  const auto number = [&](int in_a, int in_b) {
    const auto [place, is_new] = numbers.emplace((int64_t{in_a} << 32) + in_b, pairs.size());
    if (is_new) pairs.emplace_back(in_a, in_b);
    return place->second;
  };
  number(a.empty() ? Dfa::kDead : 0, b.empty() ? Dfa::kDead : 0);
  Dfa both;
  for (size_t state = 0; state < pairs.size(); ++state) {
    const auto [in_a, in_b] = pairs[state];
    both.add_state(label(a.label(in_a), b.label(in_b)));
    auto a_edges = a.edges(in_a);
    auto b_edges = b.edges(in_b);
    budget.spend(kStateCost + 2 * kEdgeCost * (a_edges.size() + b_edges.size()));
    for (const CharRange range : all_chars()) {
      for (char32_t first = range.first; first <= range.last;) {
        char32_t last = range.last;
        const int to_a = follow(a_edges, first, last);
        const int to_b = follow(b_edges, first, last);
        if (!(needs_a && to_a == Dfa::kDead) && !(needs_b && to_b == Dfa::kDead)) {
          both.add_edge({first, last, number(to_a, to_b)});
        }
        first = last + 1;
      }
    }
  }
  return both.trimmed();
}

}  // namespace

Dfa Dfa::of_words(std::span<const std::string_view> words, Budget& budget) {
  std::map<std::pair<int, char32_t>, int> children;
  std::vector<int> labels = {0};
  for (size_t index = 0; index < words.size(); ++index) {
    budget.spend(4 + 4 * words[index].size());
    int state = 0;
    for (size_t position = 0; position < words[index].size();) {
      const auto [child, is_new] =
          children.try_emplace({state, next_code_point(words[index], position)}, labels.size());
      if (is_new) {
        budget.spend(kStateCost);
        labels.push_back(0);
      }
      state = child->second;
    }
    if (labels[state] == 0) labels[state] = static_cast<int>(index) + 1;
  }
  Dfa trie;
  auto child = children.begin();
  for (int state = 0; !words.empty() && state < std::ssize(labels); ++state) {
    trie.add_state(labels[state]);
    for (; child != children.end() && child->first.first == state; ++child) {
      trie.add_edge({child->first.second, child->first.second, child->second});
    }
  }
  return trie;
}

Dfa Dfa::of_lengths(int least, int most, Budget& budget) {
  const int last = most < 0 ? least : most;
  budget.spend(kStateCost * last);
  Dfa counter;
  for (int length = 0; length <= last; ++length) {
    counter.add_state(length >= least ? 1 : 0);
    if (length == most) break;
    for (const CharRange range : all_chars()) counter.add_edge({range.first, range.last, std::min(length + 1, last)});
  }
  return counter.trimmed();
}

void Dfa::add_state(int label) {
  labels_.push_back(label);
  edge_ends_.push_back(edges_.size());
}

void Dfa::add_edge(Edge edge) {
  if (!edges(size() - 1).empty() && edges_.back().target == edge.target && edges_.back().last + 1 == edge.first) {
    edges_.back().last = edge.last;
  } else {
    edges_.push_back(edge);
    ++edge_ends_.back();
  }
  is_list_ &= edges_.back().first == edges_.back().last;
}

std::vector<std::vector<int>> Dfa::sources() const {
  std::vector<std::vector<int>> sources(size());
  for (int state = 0; state < size(); ++state) {
    for (const Edge& edge : edges(state)) {
      std::vector<int>& list = sources[edge.target];
      if (list.empty() || list.back() != state) list.push_back(state);
    }
  }
  return sources;
}

Dfa Dfa::trimmed() const {
  std::vector<bool> alive(size());
  std::vector<int> pending;
  for (int state = 0; state < size(); ++state) {
    if (labels_[state] != 0) pending.push_back(state);
  }
  const auto before = sources();
  while (!pending.empty()) {
    const int state = pending.back();
    pending.pop_back();
    if (!alive[state]) pending.insert(pending.end(), before[state].begin(), before[state].end());
    alive[state] = true;
  }
  Dfa kept;
  if (empty() || !alive[0]) return kept;
  std::vector<int> numbers(size(), kDead);
  std::vector<int> order = {0};
  numbers[0] = 0;
  for (size_t place = 0; place < order.size(); ++place) {
    kept.add_state(labels_[order[place]]);
    for (const Edge& edge : edges(order[place])) {
      if (!alive[edge.target]) continue;
      if (numbers[edge.target] == kDead) {
        numbers[edge.target] = static_cast<int>(order.size());
        order.push_back(edge.target);
      }
      kept.add_edge({edge.first, edge.last, numbers[edge.target]});
    }
  }
  return kept;
}

std::span<const Dfa::Edge> Dfa::edges(int state) const {
  if (state == kDead) return {};
  return {edges_.data() + (state == 0 ? 0 : edge_ends_[state - 1]), edges_.data() + edge_ends_[state]};
}

std::span<const Dfa::Edge> Dfa::edges_from(int state, char32_t c) const {
  const auto all = edges(state);
  return {std::partition_point(all.begin(), all.end(), [c](const Edge& edge) { return edge.last < c; }), all.end()};
}

int Dfa::next(int state, char32_t c) const {
  const auto later = edges_from(state, c);
  return !later.empty() && later[0].first <= c ? later[0].target : kDead;
}

int Dfa::after(int state, std::string_view text) const {
  for (size_t position = 0; position < text.size() && state != kDead;) {
    state = next(state, next_code_point(text, position));
  }
  return state;
}

Dfa Dfa::relabelled(const std::function<int(int)>& label, Budget& budget) const {
  budget.spend(kStateCost / 2 * size() + kEdgeCost * edges_.size());
  Dfa copy = *this;
  for (int& each : copy.labels_) each = each == 0 ? 0 : label(each);
  return copy.trimmed();
}

const SharedDfa& any_text() {
  static const SharedDfa any = [] {
    Budget budget;
    return std::make_shared<const Dfa>(Dfa::of_lengths(0, -1, budget));
  }();
  return any;
}

Dfa combine(const Dfa& a, const Dfa& b, const std::function<int(int, int)>& label, Budget& budget) {
  return product(a, b, false, false, label, budget);
}

Dfa intersection(const Dfa& a, const Dfa& b, Budget& budget) {
  return product(
      a, b, true, true, [](int in_a, int in_b) { return in_b != 0 ? in_a : 0; }, budget);
}

Dfa difference(const Dfa& a, const Dfa& b, Budget& budget) {
  return product(
      a, b, true, false, [](int in_a, int in_b) { return in_b == 0 ? in_a : 0; }, budget);
}

Dfa either(const Dfa& a, const Dfa& b, Budget& budget) {
  return combine(
      a, b, [](int in_a, int in_b) { return in_a != 0 || in_b != 0 ? 1 : 0; }, budget);
}

}  // namespace lockstep::grammar
