#pragma once

#include <atomic>
#include <chrono>
#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "engine/cache_folder.h"
#include "engine/prefix_cache.h"

namespace lockstep {

// The names of a sequence's entries on disk. Each is a digest of all that the entry's bits depend on.
class EntryNames {
 public:
  EntryNames(const std::string& root, const PrefixKey& key);

  const std::string& page(int index) const { return chain_[index + 1]; }
  // What it takes to resume at a length: the slot, and the page that is still open there.
  std::string ending(const PrefixKey& key, int tokens) const;
  // Starts the names of the endings that follow so many full pages.
  std::string endings_after(int pages) const { return chain_[pages] + "-"; }

 private:
  std::vector<std::string> chain_;
};

// Memory for the reads of one restoration at a time. It is the executor's own, unless reads that were given up still
// hold that.
class ReadBuffers {
 public:
  explicit ReadBuffers(Executor& executor);
  EntryBytes take();

 private:
  struct Shared {
    std::shared_ptr<uint8_t> memory;
    std::atomic<bool> is_taken = false;
  };

  int64_t bytes_;
  std::shared_ptr<Shared> shared_ = std::make_shared<Shared>();
};

// The entries that are on their way into one sequence's memory.
class Restoration {
 public:
  struct Plan {
    int first_page = 0;
    std::vector<std::string> pages;
    std::string ending;  // only a model without slots can do without
    int tokens = 0;
  };
  Restoration(Executor& executor, CacheFolder& folder, ReadBuffers& buffers, Plan plan);

  // Copies in a bounded part of what has been read, after waiting up to `patience` for it. Returns whether it is over.
  // Only then does `holding` get longer, and only as far as whole entries take it.
  bool advance(Holding& holding, std::chrono::milliseconds patience);

 private:
  using Read = std::future<std::optional<EntryBytes>>;

  void begin_reading();

  Executor& executor_;
  CacheFolder& folder_;
  ReadBuffers& buffers_;
  Plan plan_;
  Read ending_;
  std::deque<Read> pages_;
  int asked_ = 0;
  int copied_ = 0;
};

// The prefix cache's tier on disk. It copies what finished sequences have left in the cache, a little between steps,
// and finds where a new sequence can resume. One thread uses it.
class DiskCache {
 public:
  DiskCache(Executor& executor, const std::string& folder, int64_t limit);

  // Null unless it takes the sequence well beyond `cached`, and no further than `limit`.
  std::unique_ptr<Restoration> find(const std::string& fingerprint, const CacheScope& scope, const PrefixKey& key,
                                    int cached, int limit);

  void note_finished(const std::string& fingerprint, const CacheScope& scope, const PrefixKey& key);
  bool has_unsaved() const { return !unsaved_.empty(); }
  // Copies out a bounded part of that, if the disk keeps up. What memory has lost meanwhile is not saved.
  void save_some(const PrefixCache& cache);
  void forget_unsaved() { unsaved_.clear(); }

  int64_t bytes() const { return folder_.bytes(); }

 private:
  struct Unsaved {
    CacheScope scope;
    StoredKey key;
    EntryNames names;
    CacheFolder::Rank rank = 0;
    int next_page = 0;
  };

  EntryNames names_of(const std::string& fingerprint, const CacheScope& scope, const PrefixKey& key) const;
  int64_t save_page(const Unsaved& sequence, const PageTree::Match& match);
  int64_t save_ending(const Unsaved& sequence, const PageTree::Match& match, int tokens, int slot);

  Executor& executor_;
  ReadBuffers buffers_{executor_};
  CacheFolder folder_;
  std::deque<Unsaved> unsaved_;
  CacheFolder::Rank latest_rank_ = 0;
};

}  // namespace lockstep
