#pragma once

#include <functional>
#include <list>
#include <map>
#include <set>
#include <utility>
#include <vector>

#include "engine/cache_key.h"
#include "engine/offload_budget.h"
#include "model/executor.h"

namespace lockstep {

// The unused page or slot numbers of one memory tier. Recently returned numbers go out first, which keeps a
// lazily mapped cache small.
class NumberPool {
 public:
  NumberPool(int first, int count) : capacity_(count) {
    for (int number = first + count - 1; number >= first; --number) free_.push_back(number);
  }

  int capacity() const { return capacity_; }
  int size() const { return static_cast<int>(free_.size()); }
  bool empty() const { return free_.empty(); }
  const std::vector<int>& numbers() const { return free_; }

  int take() {
    const int number = free_.back();
    free_.pop_back();
    return number;
  }
  void give(int number) { free_.push_back(number); }

 private:
  int capacity_;
  std::vector<int> free_;
};

struct Checkpoint;
struct PageNode;

struct ByKey {
  using is_transparent = void;
  bool operator()(const PageNode* a, const PageNode* b) const;
  bool operator()(const PageNode* a, const PrefixKey& b) const;
  bool operator()(const PrefixKey& a, const PageNode* b) const;
};

// Orders a node's checkpoints by the first length that each serves, and then by their tokens.
struct ByReach {
  using is_transparent = void;
  using Reach = std::pair<int, PrefixKey>;
  bool operator()(const Checkpoint* a, const Checkpoint* b) const;
  bool operator()(const Checkpoint* a, const Reach& b) const;
  bool operator()(const Reach& a, const Checkpoint* b) const;
};

// A cached page. Only full pages have children or stay pinned; a root stands for a scope and has no page.
struct PageNode {
  PageNode* parent = nullptr;
  CacheScope scope;  // of a root
  StoredKey key;
  int page = -1;
  int pins = 0;
  std::set<PageNode*, ByKey> children;         // none is a prefix of another
  std::set<Checkpoint*, ByReach> checkpoints;  // states that lie within a page's length after this node
  std::list<PageNode>::iterator place;
};

// Owns every page of the KV cache. Cached ones form a tree by their keys, and give way, least recently used first, to
// new allocations: to host memory if there is any and the budget allows, and then altogether.
class PageTree {
 public:
  // `on_drop` is told of each node just before it goes.
  PageTree(Executor& executor, std::function<void(PageNode&)> on_drop);

  struct Match {
    std::vector<PageNode*> nodes;  // the root first; the last may agree only in part
    int tokens = 0;
  };
  Match match(const CacheScope& scope, const PrefixKey& key) const;

  // Pages that are free or could be taken from the cache.
  int available() const { return free_.size() + length(idle_); }
  int allocate();
  void release(int page) { free_.give(page); }
  // A new page with the node's content. The node's ancestors must be pinned.
  int allocate_copy(PageNode& node);
  int allocate_copy(int page);

  // Pin parents first and unpin children first, so that a parent outlasts its children.
  PageNode& pin_root(const CacheScope& scope);
  void pin(PageNode& node);
  void unpin(PageNode& node);
  // Brings a pinned node back from host memory if it is there.
  void load(PageNode& node);
  bool on_host(const PageNode& node) const { return node.page >= capacity(); }

  // Takes over `page` and returns the pinned child with this key, which may have had a page already.
  PageNode& insert(PageNode& parent, const PrefixKey& key, int page);
  // Removes a root that nothing hangs on.
  void prune(PageNode& node);

  void pass_time(double seconds) { budget_.pass_time(seconds); }

  int capacity() const { return free_.capacity(); }
  int cached() const { return length(idle_); }
  int cached_on_host() const { return length(idle_on_host_); }
  int64_t host_loads() const { return host_loads_; }
  // Every page that is free or in the tree.
  std::vector<int> accounted_pages() const;

 private:
  std::list<PageNode>& list_of(const PageNode& node);
  void note_load();
  void evict();
  void drop(PageNode& top);
  void copy(int from, int to);

  Executor& executor_;
  std::function<void(PageNode&)> on_drop_;
  NumberPool free_;
  NumberPool free_on_host_;
  OffloadBudget budget_;
  std::map<CacheScope, PageNode*> roots_;
  // Each node lives in one of these. The idle ones run from least to most recently used.
  std::list<PageNode> held_;
  std::list<PageNode> idle_;
  std::list<PageNode> idle_on_host_;
  int64_t host_loads_ = 0;
};

}  // namespace lockstep
