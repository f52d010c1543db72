#include "engine/page_tree.h"

#include <algorithm>
#include <utility>

namespace lockstep {
namespace {

// In sorted order the longest common prefix is with a neighbour.
std::pair<PageNode*, int> closest_child(const PageNode& parent, const PrefixKey& key) {
  std::pair<PageNode*, int> best{nullptr, 0};
  const auto consider = [&](PageNode* child) {
    const int shared = common_prefix(child->key.view(), key);
    if (shared > best.second) best = {child, shared};
  };
  const auto next = parent.children.lower_bound(key);
  if (next != parent.children.end()) consider(*next);
  if (next != parent.children.begin()) consider(*std::prev(next));
  return best;
}

// A model without attention still gets page numbers, since the tree is also the index of its checkpoints.
int page_count(const ExecutorFacts& facts) {
  return facts.has_pages ? facts.capacity.pages : facts.capacity.slots * ceil_div(facts.context, kPageTokens);
}

}  // namespace

bool ByKey::operator()(const PageNode* a, const PageNode* b) const { return a->key.view() < b->key.view(); }
bool ByKey::operator()(const PageNode* a, const PrefixKey& b) const { return a->key.view() < b; }
bool ByKey::operator()(const PrefixKey& a, const PageNode* b) const { return a < b->key.view(); }

PageTree::PageTree(Executor& executor, std::function<void(PageNode&)> on_drop)
    : executor_(executor),
      on_drop_(std::move(on_drop)),
      free_(0, page_count(executor.facts())),
      free_on_host_(free_.capacity(), executor.facts().capacity.host_pages),
      budget_(free_on_host_.capacity()) {}

PageTree::Match PageTree::match(const CacheScope& scope, const PrefixKey& key) const {
  Match found;
  const auto root = roots_.find(scope);
  if (root == roots_.end()) return found;
  found.nodes.push_back(root->second);
  while (found.tokens < length(key)) {
    const PrefixKey next = key.slice(found.tokens, std::min(found.tokens + kPageTokens, length(key)));
    const auto [child, shared] = closest_child(*found.nodes.back(), next);
    if (child == nullptr) break;
    found.nodes.push_back(child);
    found.tokens += shared;
    if (shared < kPageTokens) break;
  }
  return found;
}

int PageTree::allocate() {
  while (free_.empty()) evict();
  return free_.take();
}

int PageTree::allocate_copy(PageNode& node) {
  if (on_host(node)) {
    pin(node);
    const int page = allocate_copy(node.page);
    note_load();
    unpin(node);
    return page;
  }
  // Left unpinned: when it is the last page there is, it is evicted with its content intact and is its own copy.
  pin(node);
  unpin(node);
  return allocate_copy(node.page);
}

int PageTree::allocate_copy(int page) {
  const int target = allocate();
  if (target != page) copy(page, target);
  return target;
}

PageNode& PageTree::pin_root(const CacheScope& scope) {
  PageNode*& root = roots_[scope];
  if (root == nullptr) {
    root = &held_.emplace_back();
    root->place = std::prev(held_.end());
    root->scope = scope;
  }
  ++root->pins;
  return *root;
}

std::list<PageNode>& PageTree::list_of(const PageNode& node) {
  if (node.pins > 0 || node.parent == nullptr) return held_;
  return on_host(node) ? idle_on_host_ : idle_;
}

void PageTree::pin(PageNode& node) {
  held_.splice(held_.end(), list_of(node), node.place);
  ++node.pins;
}

void PageTree::unpin(PageNode& node) {
  --node.pins;
  std::list<PageNode>& list = list_of(node);
  list.splice(list.end(), held_, node.place);
  prune(node);
}

void PageTree::load(PageNode& node) {
  if (!on_host(node)) return;
  const int page = allocate_copy(node.page);
  free_on_host_.give(std::exchange(node.page, page));
  note_load();
}

void PageTree::note_load() {
  ++host_loads_;
  budget_.note_load();
}

PageNode& PageTree::insert(PageNode& parent, const PrefixKey& key, int page) {
  const auto [closest, shared] = closest_child(parent, key);
  if (shared == length(key)) {
    pin(*closest);
    if (on_host(*closest) && shared == length(closest->key)) {
      free_on_host_.give(std::exchange(closest->page, page));
    } else {
      free_.give(page);
    }
    return *closest;
  }
  if (const auto next = parent.children.lower_bound(key); next != parent.children.begin()) {
    PageNode& previous = **std::prev(next);
    if (common_prefix(previous.key.view(), key) == length(previous.key)) drop(previous);
  }
  PageNode& node = held_.emplace_back();
  node.place = std::prev(held_.end());
  node.parent = &parent;
  node.key = StoredKey(key);
  node.page = page;
  node.pins = 1;
  parent.children.insert(&node);
  return node;
}

void PageTree::prune(PageNode& node) {
  if (node.parent != nullptr || node.pins > 0 || !node.children.empty() || !node.checkpoints.empty()) return;
  roots_.erase(node.scope);
  held_.erase(node.place);
}

void PageTree::evict() {
  PageNode& node = idle_.front();
  // Its children are on the host already, and of no use without it.
  const bool offload = budget_.allows() || !node.children.empty();
  if (offload && free_on_host_.empty() && !idle_on_host_.empty()) {
    drop(idle_on_host_.front());
    return;
  }
  if (!offload || free_on_host_.empty()) {
    drop(node);
    return;
  }
  budget_.note_copy();
  const int host_page = free_on_host_.take();
  copy(node.page, host_page);
  free_.give(std::exchange(node.page, host_page));
  idle_on_host_.splice(idle_on_host_.end(), idle_, node.place);
}

void PageTree::drop(PageNode& top) {
  PageNode& parent = *top.parent;
  parent.children.erase(&top);
  std::vector<PageNode*> doomed{&top};
  while (!doomed.empty()) {
    PageNode& node = *doomed.back();
    doomed.pop_back();
    doomed.insert(doomed.end(), node.children.begin(), node.children.end());
    on_drop_(node);
    (on_host(node) ? free_on_host_ : free_).give(node.page);
    list_of(node).erase(node.place);
  }
  prune(parent);
}

void PageTree::copy(int from, int to) {
  if (executor_.facts().has_pages) executor_.copy_page(from, to);
}

std::vector<int> PageTree::accounted_pages() const {
  std::vector<int> pages = free_.numbers();
  pages.insert(pages.end(), free_on_host_.numbers().begin(), free_on_host_.numbers().end());
  for (const auto* list : {&held_, &idle_, &idle_on_host_}) {
    for (const PageNode& node : *list) {
      if (node.parent != nullptr) pages.push_back(node.page);
    }
  }
  return pages;
}

}  // namespace lockstep
