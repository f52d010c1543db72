#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <list>
#include <map>
#include <span>
#include <utility>
#include <vector>

#include "engine/cache_key.h"

namespace lockstep {

enum class RecordedOutput : uint8_t { kScores, kRankedScores, kExperts };

// Records are shared only where all of this is equal.
struct RecordKind {
  CacheScope scope;
  RecordedOutput output = RecordedOutput::kScores;
  int bytes = 0;  // of one token's record

  auto operator<=>(const RecordKind&) const = default;
};

// What the rows of cached tokens returned to the host, for later requests that skip those rows but want their outputs.
// A token's record may depend on the tokens up to its own. The least recently used give way, from a prefix's end.
class RecordCache {
 public:
  static constexpr int64_t kDefaultBytes = int64_t{256} << 20;

  explicit RecordCache(int64_t max_bytes = kDefaultBytes) : max_bytes_(max_bytes) {}
  RecordCache(const RecordCache&) = delete;
  RecordCache& operator=(const RecordCache&) = delete;

  // How many leading tokens of the key have records. Keys start at a sequence's first token.
  int known(const RecordKind& kind, const PrefixKey& key) const { return match(kind, key).tokens; }
  // Those of the tokens from `from` to `end`, which must be known.
  std::vector<std::byte> read(const RecordKind& kind, const PrefixKey& key, int from, int end);
  // Those of the tokens from `from` on. They are left out unless all before them are known.
  void write(const RecordKind& kind, const PrefixKey& key, int from, std::span<const std::byte> records);

  int64_t bytes() const { return bytes_; }

 private:
  struct Node;
  using Place = std::list<Node>::iterator;
  using Children = std::map<PrefixKey, Place>;  // each key views its node's; none is a prefix of another
  using Roots = std::map<RecordKind, Children>;
  // Up to a page's length of tokens. Only full nodes have children.
  struct Node {
    StoredKey key;
    std::vector<std::byte> records;
    Roots::iterator root;
    Children* siblings = nullptr;
    Children children;
  };
  struct Match {
    std::vector<Place> path;  // the last may agree only in part
    int tokens = 0;
  };

  static int64_t size_of(const Node& node);
  Match match(const RecordKind& kind, const PrefixKey& key) const;
  void mark_used(const std::vector<Place>& path);
  void drop(Place leaf);

  int64_t max_bytes_;
  int64_t bytes_ = 0;
  Roots roots_;
  std::list<Node> nodes_;  // from least to most recently used, so every child comes before its parent
};

}  // namespace lockstep
