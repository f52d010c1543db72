#include "engine/prefix_cache.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "base/error.h"

namespace lockstep {
namespace {

int pages_for(int tokens) { return ceil_div(tokens, kPageTokens); }
int shared_pages(const Holding& holding) { return std::max(0, length(holding.shared) - 1); }

// From the start of the page in which `from` lies, up to `end`.
PrefixKey from_page_start(const PrefixKey& key, int from, int end) { return key.slice(from - from % kPageTokens, end); }

void check_each_once(std::vector<int> numbers, int count, const char* what) {
  std::sort(numbers.begin(), numbers.end());
  for (int number = 0; number < std::max(count, length(numbers)); ++number) {
    if (number >= count || number >= length(numbers) || numbers[number] != number) {
      fail("{} {} is lost or has two owners", what, number);
    }
  }
}

}  // namespace

double pages_charged(const Holding& holding) {
  double pages = length(holding.pages) - shared_pages(holding);
  // Pins only fall along a path, so it is a few runs of equally shared pages.
  for (auto run = holding.shared.end() - shared_pages(holding); run != holding.shared.end();) {
    const int pins = (*run)->pins;
    const auto end =
        std::partition_point(run, holding.shared.end(), [&](const PageNode* node) { return node->pins == pins; });
    pages += static_cast<double>(end - run) / pins;
    run = end;
  }
  return pages;
}

PrefixCache::PrefixCache(Executor& executor)
    : executor_(executor),
      has_slots_(executor.facts().has_slots),
      tree_(executor, [this](PageNode& node) { checkpoints_.drop_all(node); }),
      checkpoints_(executor, [this](PageNode& node) { tree_.prune(node); }) {}

PrefixCache::Hit PrefixCache::find(const CacheScope& scope, const PrefixKey& key, int limit) const {
  Hit hit{.pages = tree_.match(scope, key)};
  const int reach = std::min(hit.pages.tokens, limit);
  if (!has_slots_) {
    hit.tokens = reach;
    return hit;
  }
  for (int depth = 0; depth < length(hit.pages.nodes) && depth * kPageTokens <= reach; ++depth) {
    const PageNode& node = *hit.pages.nodes[depth];
    if (node.checkpoints.empty()) continue;
    if (const Resumption best = best_checkpoint(node, key.slice(depth * kPageTokens, reach), reach);
        best.tokens > hit.tokens) {
      hit.tokens = best.tokens;
      hit.checkpoint = best.checkpoint;
    }
  }
  return hit;
}

int PrefixCache::pages_needed(const Hit& hit, int tokens) {
  int needed = pages_for(tokens);
  for (int page = 0; page < hit.tokens / kPageTokens; ++page) {
    if (hit.pages.nodes[page + 1]->pins > 0) --needed;
  }
  return needed;
}

Holding PrefixCache::admit(const std::optional<CacheScope>& scope, const Hit& hit, int tokens) {
  Holding holding{.computed = hit.tokens, .committed = hit.tokens};
  const int full_pages = hit.tokens / kPageTokens;
  if (scope) holding.shared.push_back(&tree_.pin_root(*scope));
  for (int page = 0; page < full_pages; ++page) {
    holding.shared.push_back(hit.pages.nodes[page + 1]);
    tree_.pin(*holding.shared.back());
  }
  if (hit.checkpoint != nullptr) {
    holding.committed = hit.checkpoint->committed;
    holding.slot = checkpoints_.allocate_copy(*hit.checkpoint);
  } else if (has_slots_) {
    holding.slot = checkpoints_.allocate();
  }
  // The open page is copied first, because any other allocation could evict its source.
  const bool open = hit.tokens % kPageTokens != 0;
  const int open_page = open ? tree_.allocate_copy(*hit.pages.nodes[full_pages + 1]) : -1;
  for (int page = 0; page < full_pages; ++page) {
    tree_.load(*holding.shared[page + 1]);
    holding.pages.push_back(holding.shared[page + 1]->page);
  }
  if (open) holding.pages.push_back(open_page);
  grow(holding, tokens);
  return holding;
}

bool PrefixCache::grow(Holding& holding, int tokens, int spare_pages) {
  const int missing = pages_for(tokens) - length(holding.pages);
  if (missing > 0 && missing + spare_pages > tree_.available()) return false;
  for (int page = 0; page < missing; ++page) holding.pages.push_back(tree_.allocate());
  return true;
}

void PrefixCache::share_full_pages(Holding& holding, const PrefixKey& key) {
  if (holding.shared.empty()) return;
  for (int page = shared_pages(holding); page < holding.computed / kPageTokens; ++page) {
    const int start = page * kPageTokens;
    PageNode& node = tree_.insert(*holding.shared.back(), key.slice(start, start + kPageTokens), holding.pages[page]);
    holding.shared.push_back(&node);
    holding.pages[page] = node.page;  // Equal keys give equal bits, so a page that was there already serves.
  }
}

void PrefixCache::share_open_page(Holding& holding, const PrefixKey& key) {
  share_full_pages(holding, key);
  if (holding.shared.empty() || holding.computed % kPageTokens == 0 || tree_.available() == 0) return;
  const int copy = tree_.allocate_copy(holding.pages[holding.computed / kPageTokens]);
  tree_.unpin(tree_.insert(*holding.shared.back(), from_page_start(key, holding.computed, holding.computed), copy));
}

void PrefixCache::share_state(Holding& holding, const PrefixKey& key) {
  share_full_pages(holding, key);
  if (!has_slots_ || holding.shared.empty() || holding.committed == 0) return;
  PageNode& node = *holding.shared[holding.committed / kPageTokens];
  const PrefixKey tail = from_page_start(key, holding.committed, holding.computed);
  if (checkpoints_.refresh(node, tail, holding.committed) || checkpoints_.available() == 0) return;
  const int slot = checkpoints_.allocate();
  executor_.copy_slot(holding.slot, slot);
  checkpoints_.insert(node, tail, holding.committed, slot);
}

void PrefixCache::release(Holding& holding, const PrefixKey& key) {
  share_full_pages(holding, key);
  const bool caching = !holding.shared.empty();
  int page = shared_pages(holding);
  if (caching && holding.computed % kPageTokens != 0) {
    const PrefixKey open = from_page_start(key, holding.computed, holding.computed);
    tree_.unpin(tree_.insert(*holding.shared.back(), open, holding.pages[page++]));
  }
  for (; page < length(holding.pages); ++page) tree_.release(holding.pages[page]);

  if (has_slots_) {
    PageNode* node = caching && holding.committed > 0 ? holding.shared[holding.committed / kPageTokens] : nullptr;
    const PrefixKey tail = from_page_start(key, holding.committed, holding.computed);
    if (node != nullptr && !checkpoints_.refresh(*node, tail, holding.committed)) {
      checkpoints_.insert(*node, tail, holding.committed, holding.slot);
    } else {
      checkpoints_.release(holding.slot);
    }
  }
  for (auto node = holding.shared.rbegin(); node != holding.shared.rend(); ++node) tree_.unpin(**node);
  holding = {};
}

void PrefixCache::set_time(double seconds) {
  const double passed = seconds - std::exchange(time_, seconds);
  tree_.pass_time(passed);
  checkpoints_.pass_time(passed);
}

int PrefixCache::token_capacity() const {
  return std::min(tree_.capacity(), std::numeric_limits<int>::max() / kPageTokens) * kPageTokens;
}

void PrefixCache::report(EngineStatistics& statistics) const {
  statistics.total_pages = tree_.capacity();
  statistics.used_pages = tree_.capacity() - tree_.available();
  statistics.cached_pages = tree_.cached();
  statistics.cached_host_pages = tree_.cached_on_host();
  statistics.total_slots = checkpoints_.capacity();
  statistics.used_slots = checkpoints_.capacity() - checkpoints_.available();
  statistics.cached_slots = checkpoints_.cached();
  statistics.cached_host_slots = checkpoints_.cached_on_host();
  statistics.host_tier_loads = tree_.host_loads() + checkpoints_.host_loads();
}

void PrefixCache::check(const std::vector<const Holding*>& holdings) const {
  std::vector<int> pages = tree_.accounted_pages();
  std::vector<int> slots = checkpoints_.accounted_slots();
  for (const Holding* holding : holdings) {
    pages.insert(pages.end(), holding->pages.begin() + shared_pages(*holding), holding->pages.end());
    if (has_slots_) slots.push_back(holding->slot);
  }
  const CacheCapacity& capacity = executor_.facts().capacity;
  check_each_once(std::move(pages), tree_.capacity() + capacity.host_pages, "page");
  check_each_once(std::move(slots), has_slots_ ? capacity.slots + capacity.host_slots : 0, "slot");
}

}  // namespace lockstep
