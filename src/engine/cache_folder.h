#pragma once

#include <cstdint>
#include <filesystem>
#include <future>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "base/files.h"
#include "base/workers.h"

namespace lockstep {

// A share in memory for one entry.
class EntryBytes {
 public:
  // Not cleared, since that would cost as much as filling it.
  explicit EntryBytes(int64_t size)
      : data_(new uint8_t[size], [](const uint8_t* data) { delete[] data; }), size_(size) {}
  EntryBytes(const EntryBytes& whole, int64_t offset, int64_t size)
      : data_(whole.data_, whole.data_.get() + offset), size_(size) {}
  EntryBytes(std::shared_ptr<uint8_t> data, int64_t size) : data_(std::move(data)), size_(size) {}

  std::span<uint8_t> span() const { return {data_.get(), size_}; }

 private:
  std::shared_ptr<uint8_t> data_;
  size_t size_;
};

// The files of the prefix cache on disk: named entries with checksums, within a size limit. Threads of its own do the
// reading and writing, and nothing that goes wrong with a file is an error. docs/internals/engine.md has the format.
class CacheFolder {
 public:
  // When the folder is full, the lowest rank goes first. It is kept as a file's time of modification, in nanoseconds.
  using Rank = int64_t;

  // Throws if the folder cannot be made, is somebody else's, or is in use.
  CacheFolder(const std::filesystem::path& path, int64_t limit);

  bool holds(const std::string& name) const;
  bool holds_any(const std::string& name_prefix) const;
  // Raises the rank of an entry that is there or on its way, and says whether there is one.
  bool renew(const std::string& name, Rank rank);
  // Nothing is written if only entries of a higher rank could make room.
  void write(const std::string& name, Rank rank, EntryBytes bytes);
  // Fills `bytes` and hands them back. An entry that is damaged or of another size gives nothing, and is removed.
  std::future<std::optional<EntryBytes>> read(const std::string& name, EntryBytes bytes);

  int64_t bytes() const;
  int64_t unwritten_bytes() const;

 private:
  struct Entry {
    Rank rank = 0;
    int64_t bytes = 0;
  };

  void list_files();
  void add(const std::string& name, const Entry& entry);
  void forget(const std::string& name);
  bool make_room(int64_t bytes, Rank rank);
  void store(const std::string& name, Rank rank, std::span<const uint8_t> bytes);
  void load(const std::string& name, std::span<uint8_t> bytes) const;

  const std::filesystem::path path_;
  const int64_t limit_;
  const File lock_;
  bool has_warned_ = false;  // the writer's own

  mutable std::mutex mutex_;
  std::map<std::string, Entry> entries_;
  std::set<std::pair<Rank, std::string>> by_rank_;
  std::map<std::string, Rank> unwritten_;
  int64_t bytes_ = 0;
  int64_t unwritten_bytes_ = 0;

  Workers readers_;
  Workers writer_{1};
};

}  // namespace lockstep
