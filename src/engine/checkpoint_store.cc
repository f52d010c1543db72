#include "engine/checkpoint_store.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace lockstep {
namespace {

// Tokens that a checkpoint must save to be worth a step: few where a branch has been seen, more for a guess.
constexpr int kBranchGain = 32;
constexpr int kTailGain = 2048;
constexpr int kTailTokens = 32;  // room for a timestamp or a question and the template's closing tokens

}  // namespace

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
  consider(prompt.matched, kBranchGain);
  consider(prompt.queued, kTokensWorthAStep);
  if (!prompt.hints.empty()) {
    const auto [first, last] = std::minmax_element(prompt.hints.begin(), prompt.hints.end());
    consider(std::max(0, *first), kTokensWorthAStep);
    consider(std::max(0, *last), kTokensWorthAStep);
  }
  // Once a branch has been seen, the next request is more likely to branch there too.
  const bool branch_near_end =
      prompt.matched - prompt.resumed >= kBranchGain && prompt.tokens - prompt.matched < kTokensWorthAStep;
  if (!branch_near_end) consider((prompt.tokens - kTailTokens) / kPageTokens * kPageTokens, kTailGain);
  std::sort(pauses.begin(), pauses.end());
  return pauses;
}

CheckpointStore::CheckpointStore(Executor& executor, std::function<void(PageNode&)> on_evict)
    : executor_(executor),
      on_evict_(std::move(on_evict)),
      free_(0, executor.facts().has_slots ? executor.facts().capacity.slots : 0),
      free_on_host_(free_.capacity(), executor.facts().has_slots ? executor.facts().capacity.host_slots : 0) {}

int CheckpointStore::allocate_copy(Checkpoint& checkpoint) {
  checkpoint.last_used = ++clock_;
  const int source = checkpoint.slot;
  const bool from_host = is_on_host(checkpoint);
  // An evicted slot keeps its content, so a source on the device may become its own copy.
  const int target = allocate_sparing(from_host ? &checkpoint : nullptr);
  if (target != source) executor_.copy_slot(source, target);
  if (from_host) ++host_loads_;
  return target;
}

bool CheckpointStore::refresh(const PageNode& node, const PrefixKey& tail, int committed) {
  for (Checkpoint* checkpoint : node.checkpoints) {
    if (checkpoint->committed <= committed && common_prefix(checkpoint->tail.view(), tail) == length(tail)) {
      checkpoint->last_used = ++clock_;
      return true;
    }
  }
  return false;
}

void CheckpointStore::insert(PageNode& node, const PrefixKey& tail, int committed, int slot) {
  on_device_.push_back({&node, StoredKey(tail), committed, slot, ++clock_});
  on_device_.back().place = std::prev(on_device_.end());
  node.checkpoints.push_back(&on_device_.back());
}

void CheckpointStore::drop_all(PageNode& node) {
  while (!node.checkpoints.empty()) drop(*node.checkpoints.back());
}

// Every doubling of the length buys a quarter of a turnover of the store, so a long conversation outlives a burst
// of short ones but nothing stays for ever.
double CheckpointStore::worth(const Checkpoint& checkpoint) const {
  const double turnover = capacity() + free_on_host_.capacity();
  return static_cast<double>(checkpoint.last_used) +
         turnover / 4 * std::log2(1 + static_cast<double>(checkpoint.committed) / kPageTokens);
}

Checkpoint* CheckpointStore::least_worth(std::list<Checkpoint>& list, const Checkpoint* spared) const {
  Checkpoint* least = nullptr;
  double lowest = 0;
  for (Checkpoint& checkpoint : list) {
    const double value = worth(checkpoint);
    if (&checkpoint != spared && (least == nullptr || value < lowest)) {
      least = &checkpoint;
      lowest = value;
    }
  }
  return least;
}

int CheckpointStore::allocate_sparing(const Checkpoint* spared) {
  if (!free_.empty()) return free_.take();
  Checkpoint& victim = *least_worth(on_device_, nullptr);
  const bool offload = victim.committed >= kShortestWorthOffloading;
  if (offload && free_on_host_.empty()) {
    if (Checkpoint* oldest = least_worth(on_host_, spared)) evict(*oldest);
  }
  if (!offload || free_on_host_.empty()) {
    evict(victim);
    return free_.take();
  }
  const int host_slot = free_on_host_.take();
  executor_.copy_slot(victim.slot, host_slot);
  on_host_.splice(on_host_.end(), on_device_, victim.place);
  return std::exchange(victim.slot, host_slot);
}

void CheckpointStore::evict(Checkpoint& checkpoint) {
  PageNode& node = *checkpoint.node;
  drop(checkpoint);
  on_evict_(node);
}

void CheckpointStore::drop(Checkpoint& checkpoint) {
  std::erase(checkpoint.node->checkpoints, &checkpoint);
  const bool host = is_on_host(checkpoint);
  (host ? free_on_host_ : free_).give(checkpoint.slot);
  (host ? on_host_ : on_device_).erase(checkpoint.place);
}

std::vector<int> CheckpointStore::accounted_slots() const {
  std::vector<int> slots = free_.numbers();
  slots.insert(slots.end(), free_on_host_.numbers().begin(), free_on_host_.numbers().end());
  for (const auto* list : {&on_device_, &on_host_}) {
    for (const Checkpoint& checkpoint : *list) slots.push_back(checkpoint.slot);
  }
  return slots;
}

}  // namespace lockstep
