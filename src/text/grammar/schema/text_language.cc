#include "text/grammar/schema/text_language.h"

#include <algorithm>
#include <cstdint>
#include <utility>

namespace lockstep::grammar {
namespace {

// Up to this length, endings are counted with regard to it. A set hardly uses up the texts that a longer one allows.
constexpr int kShortText = 8;

// Each state's distance to the nearest one that starts at 0, along `sources` backwards.
void spread_distances(std::vector<int>& distances, const std::vector<std::vector<int>>& sources) {
  std::vector<int> order;
  for (int state = 0; state < std::ssize(sources); ++state) {
    if (distances[state] == 0) order.push_back(state);
  }
  for (size_t place = 0; place < order.size(); ++place) {
    for (const int source : sources[order[place]]) {
      if (distances[source] != kUnlimited) continue;
      distances[source] = distances[order[place]] + 1;
      order.push_back(source);
    }
  }
}

}  // namespace

TextLanguage::TextLanguage(StringShape shape, Budget& budget) : dfa_(std::move(shape.dfa)), lengths_(shape.sizes) {
  budget.spend(16 + 8 * dfa_->size() + dfa_->edge_count());
  const auto sources = dfa_->sources();
  if (dfa_ != any_text()) find_shortest(sources, budget);
  lengths_.most <= kShortText ? count_short_endings(budget) : count_endings(sources);
  find_plain_runs();
}

void TextLanguage::find_shortest(const std::vector<std::vector<int>>& sources, Budget& budget) {
  const size_t states = dfa_->size();
  for (size_t state = 0; state < states; ++state)
    shortest_.push_back(dfa_->label(static_cast<int>(state)) != 0 ? 0 : kUnlimited);
  spread_distances(shortest_, sources);
  for (const int distance : shortest_) most_to_end_ = std::max(most_to_end_, distance);
  most_to_end_early_ = most_to_end_;
  for (int least = 1; least <= lengths_.least; ++least) {
    budget.spend(1 + (2 * states + dfa_->edge_count()) / 4);
    for (size_t state = 0; state < states; ++state) {
      int fewest = kUnlimited;
      for (const Dfa::Edge& edge : dfa_->edges(static_cast<int>(state)))
        fewest = std::min(fewest, shortest(edge.target, least - 1) + 1);
      shortest_.push_back(fewest);
      most_to_end_early_ = std::max(most_to_end_early_, fewest == kUnlimited ? kUnlimited : fewest - least);
    }
  }
}

// A state that can reach a cycle never gets its turn, and keeps kUnlimited.
void TextLanguage::count_endings(const std::vector<std::vector<int>>& sources) {
  endings_.assign(dfa_->size(), kUnlimited);
  std::vector<int> open_targets(dfa_->size());
  for (const std::vector<int>& list : sources) {
    for (const int source : list) ++open_targets[source];
  }
  std::vector<int> ready;
  for (int state = 0; state < dfa_->size(); ++state) {
    if (open_targets[state] == 0) ready.push_back(state);
  }
  while (!ready.empty()) {
    const int state = ready.back();
    ready.pop_back();
    int64_t ways = dfa_->label(state) != 0 ? 1 : 0;
    for (const Dfa::Edge& edge : dfa_->edges(state))
      ways += int64_t{edge.last - edge.first + 1} * endings_[edge.target];
    endings_[state] = static_cast<int>(std::min<int64_t>(ways, kUnlimited));
    for (const int source : sources[state]) {
      if (--open_targets[source] == 0) ready.push_back(source);
    }
  }
}

void TextLanguage::count_short_endings(Budget& budget) {
  for (int room = 0; room <= lengths_.most; ++room) {
    budget.spend(dfa_->size() + dfa_->edge_count() / 2);
    const int length = lengths_.most - room;
    for (int state = 0; state < dfa_->size(); ++state) {
      int64_t ways = dfa_->label(state) != 0 && length >= lengths_.least ? 1 : 0;
      for (const Dfa::Edge& edge : dfa_->edges(room == 0 ? Dfa::kDead : state)) {
        ways += int64_t{edge.last - edge.first + 1} * endings(edge.target, length + 1);
      }
      endings_.push_back(static_cast<int>(std::min<int64_t>(ways, kUnlimited)));
    }
  }
}

int TextLanguage::endings(int state, int length) const {
  if (lengths_.most <= kShortText) return endings_[(lengths_.most - length) * dfa_->size() + state];
  return length == lengths_.most ? 1 : endings_[state];
}

void TextLanguage::find_plain_runs() {
  plain_runs_.assign(dfa_->size(), kUnlimited);
  std::vector<std::vector<int>> sources(dfa_->size());
  for (int state = 0; state < dfa_->size(); ++state) {
    for (const CharRange range : plain_chars()) {
      char32_t next = range.first;
      for (const Dfa::Edge& edge : dfa_->edges_from(state, next)) {
        if (edge.first > next || next > range.last) break;
        sources[edge.target].push_back(state);
        next = edge.last + 1;
      }
      if (next > range.last) continue;
      plain_runs_[state] = 0;
      break;
    }
  }
  spread_distances(plain_runs_, sources);
}

int TextLanguage::shortest(int state, int least) const {
  return shortest_.empty() ? least : shortest_[static_cast<size_t>(least) * dfa_->size() + state];
}

bool TextLanguage::can_end(int state, int length) const {
  const int more = shortest(state, std::max(lengths_.least - length, 0));
  return more != kUnlimited && length + more <= lengths_.most;
}

PlainRun TextLanguage::plain_run(int state, int length) const {
  const int to_end = length < lengths_.least ? most_to_end_early_ : most_to_end_;
  if (to_end == kUnlimited || std::max(length, lengths_.least) > lengths_.most - to_end) return {};
  const int room = lengths_.most - to_end - length;
  return {std::min(plain_runs_[state], room), to_end == 0 && plain_runs_[state] >= room};
}

}  // namespace lockstep::grammar
