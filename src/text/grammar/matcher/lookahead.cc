#include "text/grammar/matcher/lookahead.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace lockstep::grammar {
namespace {

// What is kept from one mask to the next: about 2 MB.
constexpr size_t kKeptStates = 1000;
constexpr size_t kKeptItems = 10'000;
// What one mask may take: about 100 MB, and a second or two.
constexpr size_t kMostStates = 50'000;
constexpr size_t kMostHeldItems = 500'000;
constexpr size_t kMostWork = 50'000'000;

}  // namespace

void Lookahead::clear() {
  states_.assign(1, {});
  if (table_.size() > 2 * kKeptStates * 256) table_ = std::vector<int32_t>();
  table_.assign(256, kDead);
  by_state_.clear();
  by_items_.clear();
  held_items_ = 0;
}

int32_t Lookahead::number(ParserState state) {
  if (state.is_dead()) return kDead;
  const auto [place, is_new] = by_state_.try_emplace(state.hash(), states_.size());
  if (is_new) {
    held_items_ += state.items.size();
    states_.push_back(std::move(state));
    table_.resize(table_.size() + 256, kUnknown);
  }
  return place->second;
}

uint64_t Lookahead::stand_at(const ParserState& state) {
  if (states_.size() > kKeptStates || held_items_ > kKeptItems || by_items_.size() > kKeptItems) clear();
  work_ = 0;
  ParserState coarse = state;
  for (Item& item : coarse.items) item.frame.rule->coarsen(item.frame, vocabulary_.longest_bytes());
  const uint64_t hash = coarse.hash();
  root_ = number(std::move(coarse));
  return hash;
}

int32_t Lookahead::work_out(int32_t from, uint8_t byte) {
  work_ += states_[from].items.size();
  if (work_ > kMostWork || states_.size() > kMostStates || held_items_ > kMostHeldItems) {
    fail<UsageError>("the grammar has too many ways to go on from here");
  }
  std::vector<Item> items = take_byte(states_[from], byte);
  int32_t to = kDead;
  if (!items.empty()) {
    uint64_t hash = 0;
    for (Item& item : items) {
      item.frame.rule->coarsen(item.frame, vocabulary_.longest_bytes());
      hash += item.hash();
    }
    work_ += 4 * items.size();
    if (const auto known = by_items_.find(hash); known != by_items_.end()) {
      to = known->second;
    } else {
      by_items_[hash] = to = number(follow_moves(std::move(items)));
      work_ += 16 * states_[to].items.size();
    }
  }
  return table_[from * size_t{256} + byte] = to;
}

bool Lookahead::allows(std::string_view bytes) {
  int32_t state = root_;
  for (const uint8_t byte : bytes) {
    const int32_t known = table_[state * size_t{256} + byte];
    state = known == kUnknown ? work_out(state, byte) : known;
  }
  return state != kDead;
}

size_t Lookahead::walk(const TokenTrie& trie, int known_chars, std::span<uint32_t> mask) {
  std::vector<int32_t> path(vocabulary_.longest_bytes() + 1, root_);
  const std::span<const TokenTrie::Node> nodes = trie.nodes;
  const int32_t* table = table_.data();
  size_t visited = 0;
  for (size_t place = 0; place < nodes.size(); ++visited) {
    const TokenTrie::Node node = nodes[place];
    const int32_t from = path[node.depth];
    int32_t to = node.longest <= known_chars ? kDead : table[from * size_t{256} + node.byte];
    if (to == kUnknown) {
      to = work_out(from, node.byte);
      table = table_.data();
    }
    if (to == kDead) {
      place = node.end;
      continue;
    }
    path[node.depth + 1] = to;
    allow_token(mask, node.token);
    ++place;
  }
  for (const auto& [token, twin] : trie.twins) {
    if ((mask[twin / 32] >> (twin % 32) & 1U) != 0) allow_token(mask, token);
  }
  return visited;
}

size_t Lookahead::fill(std::span<uint32_t> mask) {
  PlainRun run{0, true};
  for (const Item& item : states_[root_].items) {
    const PlainRun own = item.frame.rule->plain_run(item.frame);
    run = {std::max(run.chars, own.chars), run.is_limit && own.is_limit};
  }
  std::copy_n(vocabulary_.plain_up_to(run.chars).begin(), mask.size(), mask.begin());
  size_t visited = walk(vocabulary_.others(), 0, mask);
  if (!run.is_limit && run.chars < vocabulary_.longest_plain()) visited += walk(vocabulary_.plain(), run.chars, mask);
  mask[vocabulary_.spare_bit() / 32] &= ~(1U << (vocabulary_.spare_bit() % 32));
  return visited + work_;
}

}  // namespace lockstep::grammar
