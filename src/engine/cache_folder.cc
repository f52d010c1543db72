#include "engine/cache_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <limits>
#include <system_error>

#include "base/error.h"
#include "base/hasher.h"
#include "base/integers.h"
#include "base/log.h"
#include "base/parallel.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr int kMostReaders = 8;
constexpr int64_t kBlockBytes = 4096;
constexpr int64_t kNanoseconds = 1'000'000'000;
constexpr std::string_view kPartialName = "partial";

struct Header {
  std::array<char, 4> magic = {'L', 'S', 'P', 'C'};
  uint32_t version = 1;
  uint64_t checksum = 0;

  bool operator==(const Header&) const = default;
};

// The name counts too, so that a file cannot stand in for another.
Header header_of(const std::string& name, std::span<const uint8_t> bytes) {
  Hasher hasher;
  hasher.add(name).add_bytes(bytes.data(), bytes.size());
  return {.checksum = hasher.value()};
}

// Entries have a subfolder to themselves, so that eviction never meets a file of the user's.
fs::path private_subfolder(const fs::path& parent) {
  fs::path path = fs::absolute(parent) / "lockstep-prefixes";
  std::error_code error;
  fs::create_directories(parent, error);
  if (!error && mkdir(path.c_str(), S_IRWXU) != 0 && errno != EEXIST) error.assign(errno, std::generic_category());
  if (error) fail("cannot make the cache folder {}: {}", parent.string(), error.message());
  struct stat status = {};
  if (lstat(path.c_str(), &status) != 0 || !S_ISDIR(status.st_mode) || status.st_uid != geteuid()) {
    fail("{} is not a folder of this user's, so it cannot hold the prefix cache", path.string());
  }
  if (chmod(path.c_str(), S_IRWXU) != 0) fail("cannot make {} private", path.string());
  return path;
}

void set_rank(const fs::path& path, CacheFolder::Rank rank) {
  const timespec time{rank / kNanoseconds, rank % kNanoseconds};
  utimensat(AT_FDCWD, path.c_str(), std::array{time, time}.data(), 0);
}

void read_exactly(File& file, void* to, size_t size) {
  for (std::span rest(static_cast<char*>(to), size); !rest.empty();) {
    const size_t count = file.read(rest);
    if (count == 0) fail("it is cut short");
    rest = rest.subspan(count);
  }
}

}  // namespace

CacheFolder::CacheFolder(const fs::path& path, int64_t limit)
    : path_(private_subfolder(path)),
      limit_(limit),
      lock_(path_, O_RDONLY | O_DIRECTORY),
      readers_(std::min(available_cores(), kMostReaders)) {
  if (flock(lock_.descriptor(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    fail("the cache folder {} is in use by another Lockstep; give each its own", path.string());
  }
  unlink((path_ / kPartialName).c_str());
  list_files();
  make_room(0, std::numeric_limits<Rank>::max());
}

void CacheFolder::list_files() {
  for (const fs::directory_entry& file : fs::directory_iterator(path_)) {
    struct stat status = {};
    if (lstat(file.path().c_str(), &status) != 0 || !S_ISREG(status.st_mode)) continue;
    add(file.path().filename(), {status.st_mtim.tv_sec * kNanoseconds + status.st_mtim.tv_nsec,
                                 round_up<int64_t>(status.st_size, kBlockBytes)});
  }
}

void CacheFolder::add(const std::string& name, const Entry& entry) {
  entries_.emplace(name, entry);
  by_rank_.emplace(entry.rank, name);
  bytes_ += entry.bytes;
}

void CacheFolder::forget(const std::string& name) {
  const auto found = entries_.find(name);
  if (found == entries_.end()) return;
  by_rank_.erase({found->second.rank, name});
  bytes_ -= found->second.bytes;
  entries_.erase(found);
}

bool CacheFolder::holds(const std::string& name) const {
  const std::lock_guard lock(mutex_);
  return entries_.contains(name);
}

bool CacheFolder::holds_any(const std::string& name_prefix) const {
  const std::lock_guard lock(mutex_);
  const auto first = entries_.lower_bound(name_prefix);
  return first != entries_.end() && first->first.starts_with(name_prefix);
}

int64_t CacheFolder::bytes() const {
  const std::lock_guard lock(mutex_);
  return bytes_;
}

int64_t CacheFolder::unwritten_bytes() const {
  const std::lock_guard lock(mutex_);
  return unwritten_bytes_;
}

bool CacheFolder::renew(const std::string& name, Rank rank) {
  const std::lock_guard lock(mutex_);
  if (const auto coming = unwritten_.find(name); coming != unwritten_.end()) {
    coming->second = rank;
    return true;
  }
  const auto found = entries_.find(name);
  if (found == entries_.end()) return false;
  const Entry renewed{rank, found->second.bytes};
  forget(name);
  add(name, renewed);
  writer_.post([this, name, rank] { set_rank(path_ / name, rank); });
  return true;
}

bool CacheFolder::make_room(int64_t bytes, Rank rank) {
  if (bytes > limit_) return false;
  while (true) {
    std::unique_lock lock(mutex_);
    if (bytes_ + bytes <= limit_) return true;
    const auto [lowest, name] = *by_rank_.begin();
    if (lowest > rank) return false;
    forget(name);
    lock.unlock();
    unlink((path_ / name).c_str());
  }
}

void CacheFolder::write(const std::string& name, Rank rank, EntryBytes bytes) {
  {
    const std::lock_guard lock(mutex_);
    unwritten_.emplace(name, rank);
    unwritten_bytes_ += std::ssize(bytes.span());
  }
  writer_.post([this, name, rank, bytes = std::move(bytes)] {
    const int64_t size = round_up<int64_t>(std::ssize(bytes.span()) + int64_t{sizeof(Header)}, kBlockBytes);
    bool is_stored = make_room(size, rank);
    try {
      if (is_stored) store(name, rank, bytes.span());
    } catch (const std::exception& error) {
      is_stored = false;
      unlink((path_ / kPartialName).c_str());
      if (!std::exchange(has_warned_, true)) log_warning("some prefixes will not be kept on disk: {}", error.what());
    }
    const std::lock_guard lock(mutex_);
    const Rank latest = unwritten_.extract(name).mapped();
    if (is_stored) add(name, {latest, size});
    unwritten_bytes_ -= std::ssize(bytes.span());
  });
}

// There is no fsync: what a power cut tears, the checksum finds.
void CacheFolder::store(const std::string& name, Rank rank, std::span<const uint8_t> bytes) {
  const fs::path partial = path_ / kPartialName;
  File file(partial, O_WRONLY | O_CREAT | O_TRUNC);
  fchmod(file.descriptor(), S_IRUSR | S_IWUSR);
  const Header header = header_of(name, bytes);
  file.write({reinterpret_cast<const char*>(&header), sizeof(header)});
  file.write({reinterpret_cast<const char*>(bytes.data()), bytes.size()});
  set_rank(partial, rank);
  fs::rename(partial, path_ / name);
}

void CacheFolder::load(const std::string& name, std::span<uint8_t> bytes) const {
  File file(path_ / name, O_RDONLY);
  Header header;
  read_exactly(file, &header, sizeof(header));
  read_exactly(file, bytes.data(), bytes.size());
  if (header != header_of(name, bytes)) fail("its checksum is wrong");
}

std::future<std::optional<EntryBytes>> CacheFolder::read(const std::string& name, EntryBytes bytes) {
  return readers_.post([this, name, bytes = std::move(bytes)]() mutable -> std::optional<EntryBytes> {
    try {
      load(name, bytes.span());
      return std::move(bytes);
    } catch (const Error& error) {
      if (holds(name)) log_warning("dropping entry {} of the cache folder: {}", name, error.what());
      unlink((path_ / name).c_str());
      const std::lock_guard lock(mutex_);
      forget(name);
      return std::nullopt;
    }
  });
}

}  // namespace lockstep
