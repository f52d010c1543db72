#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "engine/checkpoint_store.h"
#include "engine/page_tree.h"
#include "engine/record_cache.h"
#include "engine/statistics.h"

namespace lockstep {

// The memory of one running sequence.
struct Holding {
  std::vector<int32_t> pages;
  std::vector<PageNode*> shared;  // the root, then the nodes of the leading pages; empty if nothing is to be cached
  int slot = 0;
  int computed = 0;   // tokens whose rows have been launched and will not be taken back
  int committed = 0;  // those of them that the slot does not hold as tentative rows
};

// The pages that it holds, each divided among the sequences that share it.
double pages_charged(const Holding& holding);

// Gives sequences their pages and slots, and keeps what they computed for later sequences. Steps and copies run in
// order, so memory may change hands while a step that uses it is still in flight.
class PrefixCache {
 public:
  explicit PrefixCache(Executor& executor);
  PrefixCache(const PrefixCache&) = delete;
  PrefixCache& operator=(const PrefixCache&) = delete;

  // Valid until the next call that changes the cache.
  struct Hit {
    PageTree::Match pages;  // may reach further than `tokens` where a checkpoint is missing
    Checkpoint* checkpoint = nullptr;
    int tokens = 0;  // where computing can resume
  };
  Hit find(const CacheScope& scope, const PrefixKey& key, int limit) const;

  // What admitting a sequence of `tokens` would take of the available pages.
  static int pages_needed(const Hit& hit, int tokens);
  int available_pages() const { return tree_.available(); }
  int total_pages() const { return tree_.capacity(); }
  // Its pages and a slot must be available. With no scope, the sequence leaves nothing in the cache.
  Holding admit(const std::optional<CacheScope>& scope, const Hit& hit, int tokens);
  // Adds pages for `tokens` if that leaves `spare_pages`.
  bool grow(Holding& holding, int tokens, int spare_pages = 0);

  // These take the sequence's key, which must cover all that it has computed.
  void share_full_pages(Holding& holding, const PrefixKey& key);
  void share_open_page(Holding& holding, const PrefixKey& key);
  void share_state(Holding& holding, const PrefixKey& key);
  void release(Holding& holding, const PrefixKey& key);

  RecordCache& records() { return records_; }

  // On a steady clock. Time renews the budget for copies to the host tier.
  void set_time(double seconds);

  int token_capacity() const;
  void report(EngineStatistics& statistics) const;
  // Throws unless every page and slot is in exactly one place: free, cached or held.
  void check(const std::vector<const Holding*>& holdings) const;

 private:
  Executor& executor_;
  bool has_slots_;
  double time_ = 0;
  PageTree tree_;
  CheckpointStore checkpoints_;
  RecordCache records_;
};

}  // namespace lockstep
