#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "text/grammar/budget.h"
#include "text/grammar/regular/char_set.h"

namespace lockstep::grammar {

struct Pattern;

// A deterministic automaton over code points. A text's label is that of the state where it ends, and 0 rejects it.
// State 0 is the start. Every state can reach a label, so an automaton that accepts nothing has no states.
class Dfa {
 public:
  static constexpr int kDead = -1;

  struct Edge {
    char32_t first;
    char32_t last;
    int target;
  };

  // Word i has the label i + 1; of equal words, the first counts.
  static Dfa of_words(std::span<const std::string_view> words, Budget& budget);
  // `most` is negative for no limit.
  static Dfa of_lengths(int least, int most, Budget& budget);
  enum class Match : uint8_t { kWhole, kAnywhere };
  // Throws UsageError if the pattern needs too many states.
  static Dfa of_pattern(const Pattern& pattern, Match match, Budget& budget);

  // To build one, add each state and then its edges in ascending order, and call `trimmed` at the end.
  void add_state(int label);
  void add_edge(Edge edge);
  Dfa trimmed() const;

  int size() const { return static_cast<int>(labels_.size()); }
  bool empty() const { return labels_.empty(); }
  // Whether no edge has more than one character, as in a list of words.
  bool is_list() const { return is_list_; }
  size_t edge_count() const { return edges_.size(); }
  int label(int state) const { return state == kDead ? 0 : labels_[state]; }
  std::span<const Edge> edges(int state) const;
  // Those of `state` that end at `c` or later.
  std::span<const Edge> edges_from(int state, char32_t c) const;
  int next(int state, char32_t c) const;
  int after(int state, std::string_view text) const;
  bool matches(std::string_view text) const { return !empty() && label(after(0, text)) != 0; }
  // For each state, the states that have an edge to it.
  std::vector<std::vector<int>> sources() const;

  Dfa relabelled(const std::function<int(int)>& label, Budget& budget) const;

 private:
  std::vector<int> labels_;
  std::vector<uint32_t> edge_ends_;
  std::vector<Edge> edges_;
  bool is_list_ = true;
};

using SharedDfa = std::shared_ptr<const Dfa>;

const SharedDfa& any_text();
// Labels each text with `label` of its labels in the two.
Dfa combine(const Dfa& a, const Dfa& b, const std::function<int(int, int)>& label, Budget& budget);
// Both keep the labels of `a`.
Dfa intersection(const Dfa& a, const Dfa& b, Budget& budget);
Dfa difference(const Dfa& a, const Dfa& b, Budget& budget);
Dfa either(const Dfa& a, const Dfa& b, Budget& budget);

}  // namespace lockstep::grammar
