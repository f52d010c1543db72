// The subset construction, extended to look-arounds. A thread that has passed a look-ahead carries it along as a
// condition, which is itself a set of threads. All look-behinds run beside the pattern from the start of the text.
#include <algorithm>
#include <boost/container_hash/hash.hpp>
#include <map>
#include <optional>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "text/grammar/regular/dfa.h"
#include "text/grammar/regular/pattern.h"

namespace lockstep::grammar {
namespace {

// One pattern cannot use up the budget, so that a tool which has such a pattern keeps the rest of its schema.
constexpr int64_t kMostWork = Budget::kLimit / 2;

// Numbers equal values alike, from 0 on.
template <class Value>
class Numbering {
 public:
  int number(Value value) {
    const auto [place, is_new] = numbers_.try_emplace(std::move(value), values_.size());
    if (is_new) values_.push_back(&place->first);
    return place->second;
  }
  const Value& operator[](int number) const { return *values_[number]; }
  int size() const { return static_cast<int>(values_.size()); }

 private:
  std::unordered_map<Value, int, boost::hash<Value>> numbers_;
  std::vector<const Value*> values_;
};

class Determinizer {
 public:
  Determinizer(const Pattern& pattern, Dfa::Match match, Budget& budget) : budget_(budget), began_(budget.spent()) {
    nodes_ = {{Node::kChars, kAnyRest, set_number(all_chars())}, {Node::kEnd}};
    start_ = match == Dfa::Match::kWhole ? add(pattern, kEnd) : anywhere(add(pattern, kAnyRest));
    divide_alphabet();
    conditions_.number({});
    thread_sets_.number({});
    thread_sets_.number({{kAnyRest, kNone}});
  }

  Dfa run() {
    Numbering<std::pair<int, int>> states;  // the pattern's threads, and those of the look-behinds
    std::vector<Thread> behind;
    for (const int start : behind_starts_) behind.emplace_back(start, kNone);
    const int first_behind = close(behind, kNever);
    states.number({close({{start_, kNone}}, first_behind), first_behind});
    at_start_ = false;
    Dfa dfa;
    for (int state = 0; state < states.size(); ++state) {
      const auto [threads, before] = states[state];
      dfa.add_state(accepts(threads) ? 1 : 0);
      std::map<int, std::vector<Thread>> readers;
      for (const Thread& thread : thread_sets_[threads]) {
        if (nodes_[thread.first].kind != Node::kChars) continue;
        const std::vector<int>& classes = classes_of_set_[nodes_[thread.first].detail];
        spend(2 * classes.size());
        for (const int each : classes) readers[each].push_back(thread);
      }
      std::vector<Dfa::Edge> edges;
      for (const auto& [each, reading] : readers) {
        const int now_before = step(thread_sets_[before], each, kNever);
        const int next = step(reading, each, now_before);
        if (next == kNever) continue;
        const int target = states.number({next, next == kAlways ? kNever : now_before});
        for (const CharRange range : classes_[each]) edges.push_back({range.first, range.last, target});
      }
      spend(24 + 4 * edges.size());
      std::sort(edges.begin(), edges.end(), [](const auto& a, const auto& b) { return a.first < b.first; });
      for (const Dfa::Edge& edge : edges) dfa.add_edge(edge);
    }
    return dfa.trimmed();
  }

 private:
  struct Node {
    enum Kind : uint8_t { kChars, kEnd, kFork, kStart, kLookAhead, kLookBehind } kind;
    int next = 0;
    int detail = 0;  // a set of characters, the other way, a look-ahead's start, or a look-behind's end
    bool negated = false;
  };
  using Thread = std::pair<int, int>;  // a node and a list of conditions

  static constexpr int kAnyRest = 0;  // nodes
  static constexpr int kEnd = 1;
  static constexpr int kNone = 0;   // a list of conditions, each of which is 2 * a set of threads + negated
  static constexpr int kNever = 0;  // sets of threads
  static constexpr int kAlways = 1;

  void spend(size_t units) {
    budget_.spend(units);
    if (budget_.spent() - began_ > kMostWork) fail<UsageError>("it needs too many states");
  }

  int set_number(const CharSet& set) {
    spend(set.size());
    return sets_.try_emplace(set, sets_.size()).first->second;
  }

  int add(Node node) {
    spend(8);
    nodes_.push_back(node);
    return static_cast<int>(nodes_.size()) - 1;
  }

  int anywhere(int start) { return add_repeat(Pattern::of_chars(all_chars()), 0, Pattern::kUnbounded, start); }

  // Returns the node at which `pattern`, followed by `next`, starts.
  int add(const Pattern& pattern, int next) {
    using Kind = Pattern::Kind;
    spend(1);
    if (in_look_behind_ && (pattern.kind == Kind::kLookAhead || pattern.kind == Kind::kLookBehind)) {
      fail<UsageError>("an assertion inside a look-behind cannot be enforced");
    }
    switch (pattern.kind) {
      case Kind::kSequence:
        for (auto part = pattern.parts.rbegin(); part != pattern.parts.rend(); ++part) next = add(*part, next);
        return next;
      case Kind::kChoice: {
        int start = add(pattern.parts[0], next);
        for (size_t i = 1; i < pattern.parts.size(); ++i)
          start = add({Node::kFork, add(pattern.parts[i], next), start});
        return start;
      }
      case Kind::kChars:
        return add({Node::kChars, next, set_number(pattern.chars)});
      case Kind::kRepeat:
        return add_repeat(pattern.parts[0], pattern.least, pattern.most, next);
      case Kind::kStart:
        return add({Node::kStart, next});
      case Kind::kLookAhead:
        return add({Node::kLookAhead, next, add(pattern.parts[0], kAnyRest), pattern.negated});
      case Kind::kLookBehind:
        break;
    }
    const int end = add(Node{Node::kEnd});
    in_look_behind_ = true;
    behind_starts_.push_back(anywhere(add(pattern.parts[0], end)));
    in_look_behind_ = false;
    return add({Node::kLookBehind, next, end, pattern.negated});
  }

  int add_repeat(const Pattern& part, int least, int most, int next) {
    int start = next;
    if (most == Pattern::kUnbounded) {
      start = add({Node::kFork, next});
      const int body = add(part, start);
      nodes_[start].detail = body;
    }
    for (int count = least; count < most; ++count) start = add({Node::kFork, next, add(part, start)});
    for (int count = 0; count < least; ++count) start = add(part, start);
    return start;
  }

  // Characters that lie in the same sets form one class.
  void divide_alphabet() {
    std::map<char32_t, std::vector<int>> sets_from;
    for (const auto& [set, number] : sets_) {
      for (const CharRange range : set) sets_from.insert({{range.first, {}}, {range.last + 1, {}}});
    }
    for (const auto& [set, number] : sets_) {
      for (const CharRange range : set) {
        for (auto piece = sets_from.find(range.first); piece->first <= range.last; ++piece) {
          spend(2);
          piece->second.push_back(number);
        }
      }
    }
    Numbering<std::vector<int>> signatures;
    classes_of_set_.resize(sets_.size());
    for (auto piece = sets_from.begin(); piece != sets_from.end(); ++piece) {
      if (piece->second.empty()) continue;
      const int each = signatures.number(piece->second);
      if (each == std::ssize(classes_)) {
        classes_.emplace_back();
        for (const int set : piece->second) classes_of_set_[set].push_back(each);
      }
      classes_[each].push_back({piece->first, std::next(piece)->first - 1});
    }
  }

  // Drops the conditions that are met. Nothing if one has failed.
  std::optional<int> settle(std::vector<int> list) {
    spend(6 + list.size());
    const auto is_decided = [](int condition, bool met) {
      return condition == 2 * kAlways + (met ? 0 : 1) || condition == 2 * kNever + (met ? 1 : 0);
    };
    if (std::any_of(list.begin(), list.end(), [&](int each) { return is_decided(each, false); })) return std::nullopt;
    std::erase_if(list, [&](int each) { return is_decided(each, true); });
    std::sort(list.begin(), list.end());
    list.erase(std::unique(list.begin(), list.end()), list.end());
    return conditions_.number(std::move(list));
  }

  // Follows every move that reads nothing. `before` is the set of the look-behinds' threads here.
  int close(std::vector<Thread> pending, int before) {
    std::unordered_set<Thread, boost::hash<Thread>> visited;
    std::vector<Thread> threads;
    while (!pending.empty()) {
      const Thread thread = pending.back();
      pending.pop_back();
      if (thread == Thread(kAnyRest, kNone)) return kAlways;
      spend(4);
      if (!visited.insert(thread).second) continue;
      const Node& node = nodes_[thread.first];
      if (node.kind == Node::kChars || node.kind == Node::kEnd) {
        threads.push_back(thread);
      } else if (node.kind == Node::kLookAhead) {
        std::vector<int> list = conditions_[thread.second];
        list.push_back(2 * close({{node.detail, kNone}}, before) + (node.negated ? 1 : 0));
        if (const std::optional<int> open = settle(std::move(list))) pending.emplace_back(node.next, *open);
      } else if (node.kind == Node::kFork) {
        pending.insert(pending.end(), {{node.next, thread.second}, {node.detail, thread.second}});
      } else if (node.kind == Node::kStart ? at_start_ : holds_behind(node, before)) {
        pending.emplace_back(node.next, thread.second);
      }
    }
    std::sort(threads.begin(), threads.end());
    return thread_sets_.number(std::move(threads));
  }

  bool holds_behind(const Node& node, int before) const {
    const std::vector<Thread>& threads = thread_sets_[before];
    return std::binary_search(threads.begin(), threads.end(), Thread(node.detail, kNone)) != node.negated;
  }

  int step(const std::vector<Thread>& threads, int read_class, int before) {
    spend(1 + threads.size());
    std::vector<Thread> moved;
    for (const auto& [at, list] : threads) {
      const Node& node = nodes_[at];
      if (node.kind != Node::kChars) continue;
      const std::vector<int>& classes = classes_of_set_[node.detail];
      if (!std::binary_search(classes.begin(), classes.end(), read_class)) continue;
      std::vector<int> conditions = conditions_[list];
      for (int& each : conditions) each = 2 * step(thread_sets_[each / 2], read_class, before) + each % 2;
      const std::optional<int> open = list == kNone ? kNone : settle(std::move(conditions));
      if (open) moved.emplace_back(node.next, *open);
    }
    return moved.empty() ? kNever : close(std::move(moved), before);
  }

  bool accepts(int threads) {
    spend(thread_sets_[threads].size());
    return std::any_of(thread_sets_[threads].begin(), thread_sets_[threads].end(), [this](const Thread& thread) {
      const std::vector<int>& list = conditions_[thread.second];
      return thread.first <= kEnd &&
             std::all_of(list.begin(), list.end(), [this](int each) { return accepts(each / 2) == (each % 2 == 0); });
    });
  }

  Budget& budget_;
  int64_t began_;
  std::map<CharSet, int> sets_;
  std::vector<Node> nodes_;
  int start_ = 0;
  std::vector<int> behind_starts_;
  bool in_look_behind_ = false;
  bool at_start_ = true;
  std::vector<CharSet> classes_;
  std::vector<std::vector<int>> classes_of_set_;  // ascending
  Numbering<std::vector<int>> conditions_;
  Numbering<std::vector<Thread>> thread_sets_;
};

}  // namespace

Dfa Dfa::of_pattern(const Pattern& pattern, Match match, Budget& budget) {
  return Determinizer(pattern, match, budget).run();
}

}  // namespace lockstep::grammar
