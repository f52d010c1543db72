#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <utility>
#include <vector>

#include "engine/offload_budget.h"
#include "engine/page_tree.h"

namespace lockstep {

// A state crosses the bus twice in about the time that a hundred tokens take to compute, and most are never
// asked for again.
inline constexpr int kShortestWorthOffloading = 256;

// About as many tokens as a step's fixed cost would compute.
inline constexpr int kTokensWorthAStep = 256;

struct PromptOutlook {
  int tokens = 0;
  int resumed = 0;  // where computing starts
  int matched = 0;  // leading tokens that the cache knows
  int queued = 0;   // leading tokens that the next prompt in the queue shares
  std::span<const int> hints;
  bool scored = false;
};

// The lengths, ascending, at which a recurrent model's prefill should pause for a checkpoint. Each pause costs a step,
// so there are at most five, or seven for a scored prompt.
std::vector<int> plan_checkpoints(const PromptOutlook& prompt);

// A saved recurrent state. Its slot carries tentative rows, so it can resume at any length from `committed` to the
// end of `tail`.
struct Checkpoint {
  PageNode* node = nullptr;
  StoredKey tail;  // what follows the node's key
  int committed = 0;
  int slot = 0;
  int64_t last_used = 0;
};

struct Resumption {
  Checkpoint* checkpoint = nullptr;
  int tokens = 0;
};
// The furthest that a checkpoint of the node takes a sequence which goes on from the node with `key`. Those that serve
// no length up to `latest_start` are left out.
Resumption best_checkpoint(const PageNode& node, const PrefixKey& key, int latest_start);

// Owns every state slot. Checkpoints give way to new allocations by age and by how much work they save.
class CheckpointStore {
 public:
  // `on_evict` is told of a node that has just lost a checkpoint to eviction.
  CheckpointStore(Executor& executor, std::function<void(PageNode&)> on_evict);

  // Slots that are free or could be taken from a checkpoint.
  int available() const { return free_.size() + length(on_device_); }
  int allocate() { return allocate_sparing(nullptr); }
  void release(int slot) { free_.give(slot); }
  // A new slot with the checkpoint's state. The checkpoint itself may be evicted to make room.
  int allocate_copy(Checkpoint& checkpoint);

  // Marks a checkpoint that can resume at all these lengths as used, if there is one.
  bool refresh(const PageNode& node, const PrefixKey& tail, int committed);
  // Takes over `slot`.
  void insert(PageNode& node, const PrefixKey& tail, int committed, int slot);
  void drop_all(PageNode& node);

  void pass_time(double seconds) { budget_.pass_time(seconds); }

  int capacity() const { return free_.capacity(); }
  int cached() const { return length(on_device_); }
  int cached_on_host() const { return length(on_host_); }
  int64_t host_loads() const { return host_loads_; }
  // Every slot that is free or in a checkpoint.
  std::vector<int> accounted_slots() const;

 private:
  using Rank = std::pair<double, int64_t>;
  using Tier = std::map<Rank, Checkpoint>;  // the next to give way comes first

  bool is_on_host(const Checkpoint& checkpoint) const { return checkpoint.slot >= capacity(); }
  Tier& tier_of(const Checkpoint& checkpoint) { return is_on_host(checkpoint) ? on_host_ : on_device_; }
  Rank rank(const Checkpoint& checkpoint) const;
  void mark_used(Checkpoint& checkpoint);
  int allocate_sparing(const Checkpoint* spared);
  void evict(Checkpoint& checkpoint);
  void drop(Checkpoint& checkpoint);

  Executor& executor_;
  std::function<void(PageNode&)> on_evict_;
  NumberPool free_;
  NumberPool free_on_host_;
  OffloadBudget budget_;
  Tier on_device_;
  Tier on_host_;
  int64_t clock_ = 0;
  int64_t host_loads_ = 0;
};

}  // namespace lockstep
