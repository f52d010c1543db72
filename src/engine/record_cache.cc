#include "engine/record_cache.h"

#include <algorithm>
#include <iterator>

#include "backend/step.h"

namespace lockstep {
namespace {

// The entries of the lists and maps that hold a node, and the allocator's own words.
constexpr int kNodeOverhead = 512;

}  // namespace

int64_t RecordCache::size_of(const Node& node) {
  const PrefixKey key = node.key.view();
  // The salt is a client's and may be long, so the nodes that keep a root alive pay for it.
  const size_t salt = key.start == 0 ? node.root->first.scope.salt.size() : 0;
  return static_cast<int64_t>(kNodeOverhead + salt + node.records.size() + key.tokens.size_bytes() +
                              key.spans.size_bytes());
}

RecordCache::Match RecordCache::match(const RecordKind& kind, const PrefixKey& key) const {
  Match found;
  const auto root = roots_.find(kind);
  if (root == roots_.end()) return found;
  for (const Children* children = &root->second; found.tokens < length(key);) {
    const PrefixKey next = key.slice(found.tokens, std::min(found.tokens + kPageTokens, length(key)));
    // In sorted order the longest common prefix is with a neighbour.
    const auto after = children->lower_bound(next);
    const auto before = after == children->begin() ? children->end() : std::prev(after);
    const auto shared = [&](auto child) { return child == children->end() ? 0 : common_prefix(child->first, next); };
    const auto closest = shared(before) > shared(after) ? before : after;
    const int tokens = shared(closest);
    if (tokens == 0) break;
    found.path.push_back(closest->second);
    found.tokens += tokens;
    if (tokens < kPageTokens) break;
    children = &closest->second->children;
  }
  return found;
}

std::vector<std::byte> RecordCache::read(const RecordKind& kind, const PrefixKey& key, int from, int end) {
  const Match found = match(kind, key.slice(0, end));
  std::vector<std::byte> records;
  for (int token = from; token < end;) {
    const int count = std::min(end - token, kPageTokens - token % kPageTokens);
    const auto first = found.path.at(token / kPageTokens)->records.begin() + int64_t{token % kPageTokens} * kind.bytes;
    records.insert(records.end(), first, first + int64_t{count} * kind.bytes);
    token += count;
  }
  mark_used(found.path);
  return records;
}

void RecordCache::write(const RecordKind& kind, const PrefixKey& key, int from, std::span<const std::byte> records) {
  const int end = from + static_cast<int>(records.size() / kind.bytes);
  auto [path, token] = match(kind, key.slice(0, end));
  if (token < from) return;
  while (token < end) {
    const int start = token - token % kPageTokens;
    const int stop = std::min(start + kPageTokens, end);
    Node node{.key = StoredKey(key.slice(start, stop))};
    node.records.reserve(int64_t{stop - start} * kind.bytes);
    if (token > start) {
      const Place closest = path.back();
      path.pop_back();
      node.records.assign(closest->records.begin(), closest->records.begin() + int64_t{token - start} * kind.bytes);
    }
    const auto fresh = records.subspan(int64_t{token - from} * kind.bytes, int64_t{stop - token} * kind.bytes);
    node.records.insert(node.records.end(), fresh.begin(), fresh.end());
    node.root = roots_.try_emplace(kind).first;
    node.siblings = path.empty() ? &node.root->second : &path.back()->children;

    const auto place = nodes_.insert(nodes_.end(), std::move(node));
    const PrefixKey added = place->key.view();
    const auto entry = place->siblings->emplace(added, place).first;
    bytes_ += size_of(*place);
    if (entry != place->siblings->begin()) {
      const auto [shorter, outgrown] = *std::prev(entry);
      if (common_prefix(shorter, added) == length(shorter)) drop(outgrown);
    }
    path.push_back(place);
    token = stop;
  }
  mark_used(path);
  while (bytes_ > max_bytes_) drop(nodes_.begin());
}

void RecordCache::mark_used(const std::vector<Place>& path) {
  for (auto node = path.rbegin(); node != path.rend(); ++node) nodes_.splice(nodes_.end(), nodes_, *node);
}

void RecordCache::drop(Place leaf) {
  bytes_ -= size_of(*leaf);
  leaf->siblings->erase(leaf->key.view());
  if (leaf->root->second.empty()) roots_.erase(leaf->root);
  nodes_.erase(leaf);
}

}  // namespace lockstep
