#include "engine/checkpoint_store.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

namespace lockstep {
namespace {

// Tokens that a checkpoint must save to be worth a step: few where a branch has been seen, more for a guess.
constexpr int kBranchGain = 32;
constexpr int kTailGain = 2048;
constexpr int kTailTokens = 32;  // room for a timestamp or a question and the template's closing tokens
// A scored prompt's next choice may come later, and nothing says where it will branch off.
constexpr std::array kChoiceTokens = {512, 128, 32};
// The copy of a state this long takes a hundredth of the time that computing it did, so it needs no budget.
constexpr int kAlwaysWorthOffloading = 8192;

ByReach::Reach reach_of(const Checkpoint* checkpoint) { return {checkpoint->committed, checkpoint->tail.view()}; }

bool before(const ByReach::Reach& a, const ByReach::Reach& b) {
  return a.first != b.first ? a.first < b.first : a.second < b.second;
}

}  // namespace

bool ByReach::operator()(const Checkpoint* a, const Checkpoint* b) const { return before(reach_of(a), reach_of(b)); }
bool ByReach::operator()(const Checkpoint* a, const Reach& b) const { return before(reach_of(a), b); }
bool ByReach::operator()(const Reach& a, const Checkpoint* b) const { return before(a, reach_of(b)); }

// Among those that start at one length, the longest common prefix is with a neighbour in sorted order.
Resumption best_checkpoint(const PageNode& node, const PrefixKey& key, int latest_start) {
  Resumption best;
  const auto consider = [&](Checkpoint* checkpoint) {
    const int tokens = key.start + common_prefix(checkpoint->tail.view(), key);
    if (tokens >= checkpoint->committed && tokens > best.tokens) best = {checkpoint, tokens};
  };
  const auto& all = node.checkpoints;
  for (auto first = all.begin(); first != all.end() && (*first)->committed <= latest_start;) {
    const int committed = (*first)->committed;
    const auto end = all.lower_bound(ByReach::Reach(committed + 1, key.slice(0, 0)));
    const auto next = all.lower_bound(ByReach::Reach(committed, key));
    if (next != end) consider(*next);
    if (next != first) consider(*std::prev(next));
    first = end;
  }
  return best;
}

std::vector<int> plan_checkpoints(const PromptOutlook& prompt) {
  std::vector<int> pauses;
  const auto consider = [&](int at, int gain) {
    // The checkpoint at the end of the prompt covers its last tokens.
    if (at - prompt.resumed < gain || at >= prompt.tokens - kMaxTentative) return;
    const auto makes_needless = [&](int pause) {
      return pause <= at && at - pause < std::min(gain, kTokensWorthAStep);
    };
    if (std::none_of(pauses.begin(), pauses.end(), makes_needless)) pauses.push_back(at);
  };
  // A scored prompt computes the last shared token again, whose row scores the first that differs.
  const int again = prompt.scored ? 1 : 0;
  consider(prompt.matched - again, kBranchGain);
  consider(prompt.queued - again, kTokensWorthAStep);
  if (!prompt.hints.empty()) {
    const auto [first, last] = std::minmax_element(prompt.hints.begin(), prompt.hints.end());
    consider(std::max(0, *first), kTokensWorthAStep);
    consider(std::max(0, *last), kTokensWorthAStep);
  }
  // Once a branch has been seen, the next request is more likely to branch there too.
  const bool branch_near_end =
      prompt.matched - prompt.resumed >= kBranchGain && prompt.tokens - prompt.matched < kTokensWorthAStep;
  if (prompt.scored) {
    for (const int choice : kChoiceTokens) consider(prompt.tokens - choice, kPageTokens);
  } else if (!branch_near_end) {
    consider((prompt.tokens - kTailTokens) / kPageTokens * kPageTokens, kTailGain);
  }
  std::sort(pauses.begin(), pauses.end());
  return pauses;
}

CheckpointStore::CheckpointStore(Executor& executor, std::function<void(PageNode&)> on_evict)
    : executor_(executor),
      on_evict_(std::move(on_evict)),
      free_(0, executor.facts().has_slots ? executor.facts().capacity.slots : 0),
      free_on_host_(free_.capacity(), executor.facts().has_slots ? executor.facts().capacity.host_slots : 0),
      budget_(free_on_host_.capacity()) {}

int CheckpointStore::allocate_copy(Checkpoint& checkpoint) {
  mark_used(checkpoint);
  const int source = checkpoint.slot;
  const bool from_host = is_on_host(checkpoint);
  if (from_host) budget_.note_load();
  // An evicted slot keeps its content, so a source on the device may become its own copy.
  const int target = allocate_sparing(from_host ? &checkpoint : nullptr);
  if (target != source) executor_.copy_slot(source, target);
  if (from_host) ++host_loads_;
  return target;
}

bool CheckpointStore::refresh(const PageNode& node, const PrefixKey& tail, int committed) {
  const Resumption best = best_checkpoint(node, tail, committed);
  if (best.checkpoint == nullptr || best.tokens < tail.start + length(tail)) return false;
  mark_used(*best.checkpoint);
  return true;
}

void CheckpointStore::insert(PageNode& node, const PrefixKey& tail, int committed, int slot) {
  Checkpoint checkpoint{&node, StoredKey(tail), committed, slot, ++clock_};
  const Rank place = rank(checkpoint);
  node.checkpoints.insert(&on_device_.emplace(place, std::move(checkpoint)).first->second);
}

void CheckpointStore::drop_all(PageNode& node) {
  while (!node.checkpoints.empty()) drop(**node.checkpoints.begin());
}

// Every doubling of the length buys a quarter of a turnover of the store, so a long conversation outlives a burst
// of short ones but nothing stays for ever.
CheckpointStore::Rank CheckpointStore::rank(const Checkpoint& checkpoint) const {
  const double turnover = capacity() + free_on_host_.capacity();
  const double bonus = turnover / 4 * std::log2(1 + static_cast<double>(checkpoint.committed) / kPageTokens);
  return {static_cast<double>(checkpoint.last_used) + bonus, checkpoint.last_used};
}

void CheckpointStore::mark_used(Checkpoint& checkpoint) {
  Tier& tier = tier_of(checkpoint);
  Tier::node_type entry = tier.extract(rank(checkpoint));
  entry.mapped().last_used = ++clock_;
  entry.key() = rank(entry.mapped());
  tier.insert(std::move(entry));
}

int CheckpointStore::allocate_sparing(const Checkpoint* spared) {
  if (!free_.empty()) return free_.take();
  Checkpoint& victim = on_device_.begin()->second;
  const bool offload =
      victim.committed >= kShortestWorthOffloading && (budget_.allows() || victim.committed >= kAlwaysWorthOffloading);
  if (offload && free_on_host_.empty()) {
    const auto oldest = std::ranges::find_if(on_host_, [&](const auto& entry) { return &entry.second != spared; });
    if (oldest != on_host_.end()) evict(oldest->second);
  }
  if (!offload || free_on_host_.empty()) {
    evict(victim);
    return free_.take();
  }
  budget_.note_copy();
  const int host_slot = free_on_host_.take();
  executor_.copy_slot(victim.slot, host_slot);
  on_host_.insert(on_device_.extract(on_device_.begin()));
  return std::exchange(victim.slot, host_slot);
}

void CheckpointStore::evict(Checkpoint& checkpoint) {
  PageNode& node = *checkpoint.node;
  drop(checkpoint);
  on_evict_(node);
}

void CheckpointStore::drop(Checkpoint& checkpoint) {
  checkpoint.node->checkpoints.erase(&checkpoint);
  (is_on_host(checkpoint) ? free_on_host_ : free_).give(checkpoint.slot);
  tier_of(checkpoint).erase(rank(checkpoint));
}

std::vector<int> CheckpointStore::accounted_slots() const {
  std::vector<int> slots = free_.numbers();
  slots.insert(slots.end(), free_on_host_.numbers().begin(), free_on_host_.numbers().end());
  for (const Tier* tier : {&on_device_, &on_host_}) {
    for (const auto& [place, checkpoint] : *tier) slots.push_back(checkpoint.slot);
  }
  return slots;
}

}  // namespace lockstep
