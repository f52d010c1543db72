#include "hub/file_download.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <openssl/sha.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "base/files.h"
#include "base/integers.h"
#include "base/log.h"
#include "base/parallel.h"
#include "base/progress.h"

namespace lockstep {
namespace {

constexpr int kConnections = 8;

// Each connection may hold one range in memory, and each range counts against the hub's rate limit.
uint64_t range_bytes(uint64_t file_size) { return std::clamp<uint64_t>(file_size / 32, 4 << 20, 64 << 20); }

std::filesystem::path partial_path(const std::filesystem::path& target) { return target.string() + ".incomplete"; }

// In a shared cache, what another user left may be closed to us, and then we start afresh.
std::filesystem::path writable(const std::filesystem::path& path) {
  if (access(path.c_str(), R_OK | W_OK) != 0) unlink(path.c_str());
  return path;
}

// A download in progress: the start of the file, without gaps. Its name comes from the content's checksum, so a file
// that changed on the hub starts afresh.
class PartialFile {
 public:
  PartialFile(const std::filesystem::path& target, ListedFile expected)
      : target_(target),
        expected_(std::move(expected)),
        file_(writable(partial_path(target)), O_RDWR | O_CREAT | O_APPEND) {
    if (file_.size() > expected_.size) file_.truncate(0);
    restart_digest();
    std::vector<char> buffer(size_t{1} << 20);
    while (const size_t count = file_.read(buffer)) {
      digest({buffer.data(), count});
      size_ += count;
    }
  }

  ~PartialFile() {
    if (size_ == 0) unlink(partial_path(target_).c_str());
  }

  uint64_t size() const { return size_; }

  void append(std::string_view bytes) {
    file_.write(bytes);
    digest(bytes);
    size_ += bytes.size();
  }

  void clear() {
    file_.truncate(0);
    size_ = 0;
    restart_digest();
  }

  // Renames the file to its target if the checksum matches, and clears it if not.
  bool commit_if_intact() {
    std::vector<unsigned char> sum(is_git_blob() ? SHA_DIGEST_LENGTH : SHA256_DIGEST_LENGTH);
    if (is_git_blob()) {
      SHA1_Final(sum.data(), &git_digest_);
    } else {
      SHA256_Final(sum.data(), &digest_);
    }
    if (fmt::format("{:02x}", fmt::join(sum, "")) != expected_.checksum()) {
      clear();
      return false;
    }
    file_.sync();
    std::filesystem::rename(partial_path(target_), target_);
    return true;
  }

 private:
  bool is_git_blob() const { return expected_.sha256.empty(); }

  void restart_digest() {
    SHA1_Init(&git_digest_);
    SHA256_Init(&digest_);
    if (is_git_blob()) digest(fmt::format("blob {}", expected_.size) + '\0');
  }

  void digest(std::string_view bytes) {
    if (is_git_blob()) {
      SHA1_Update(&git_digest_, bytes.data(), bytes.size());
    } else {
      SHA256_Update(&digest_, bytes.data(), bytes.size());
    }
  }

  std::filesystem::path target_;
  ListedFile expected_;
  File file_;
  uint64_t size_ = 0;
  SHA_CTX git_digest_ = {};  // for a file that the listing gives no SHA-256 of
  SHA256_CTX digest_ = {};
};

// The server answered a request for a range with the whole file.
struct RangeIgnored : std::exception {};

void check_range_start(const RemoteFile& remote, const HttpResponse& response, uint64_t offset) {
  if (!response.header("content-range").starts_with(fmt::format("bytes {}-", offset))) {
    fail("the server sent another part of {} than the one asked for", remote.name);
  }
}

// Gives `sink` the bytes from `begin` to `end`, each once, however often the transfer breaks off.
void fetch_range(const RemoteFile& remote, uint64_t begin, uint64_t end, const std::stop_token& stop,
                 const std::function<void(std::string_view)>& sink) {
  uint64_t position = begin;
  const auto attempt = [&] {
    if (position == end) return;
    const uint64_t offset = position;
    remote.get(fmt::format("{}-{}", offset, end - 1), stop, [&](const HttpResponse& response, std::string_view bytes) {
      if (response.status != 206) throw RangeIgnored();
      if (position == offset) check_range_start(remote, response, offset);
      if (bytes.size() > end - position) fail("the server sent more of {} than was asked for", remote.name);
      sink(bytes);
      position += bytes.size();
    });
    if (position < end) fail<TransientError>("{} ended early, at byte {}", remote.name, position);
  };
  with_retries(
      remote.retries, attempt, [&] { return position; }, stop);
}

// Fetches the rest of a file as several ranges at once. The earliest goes straight to the file while later ones wait
// in memory for their turn, so the file has no gaps: it is hashed as it grows, and its size says where to resume.
class ParallelRanges {
 public:
  ParallelRanges(const RemoteFile& remote, uint64_t size, PartialFile& partial)
      : remote_(remote),
        size_(size),
        first_(partial.size()),
        partial_(partial),
        progress_(remote.name, size, ProgressBar::Unit::kBytes, first_) {}

  void run() {
    const auto count = static_cast<int64_t>(ceil_div(size_ - first_, range_bytes(size_)));
    parallel_for(
        count, [this](int64_t index) { fetch_or_stop(index); }, kConnections);
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  // A thread takes no other range until its own is written, so ranges in progress never share a slot.
  struct Slot {
    std::mutex mutex;
    std::string held;
    int64_t writer = 0;  // the range that may write to the file
  };

  void fetch_or_stop(int64_t index) {
    try {
      if (!stop_.stop_requested()) fetch(index);
    } catch (...) {
      if (stop_.request_stop()) failure_ = std::current_exception();
    }
  }

  void fetch(int64_t index) {
    const uint64_t begin = first_ + index * range_bytes(size_);
    Slot& slot = slots_[index % kConnections];
    const auto receive = [&](std::string_view bytes) {
      progress_.advance(bytes.size());
      const std::lock_guard lock(slot.mutex);
      if (slot.writer == index) return partial_.append(bytes);
      slot.held += bytes;
    };
    fetch_range(remote_, begin, std::min(begin + range_bytes(size_), size_), stop_.get_token(), receive);

    std::unique_lock lock(mutex_);
    if (!turn_passed_.wait(lock, stop_.get_token(), [&] { return turn_ == index; })) return;
    Slot& next = slots_[(index + 1) % kConnections];
    const std::lock_guard next_lock(next.mutex);
    partial_.append(std::exchange(next.held, {}));
    next.writer = ++turn_;
    turn_passed_.notify_all();
  }

  const RemoteFile& remote_;
  const uint64_t size_;
  const uint64_t first_;
  PartialFile& partial_;
  ProgressBar progress_;
  std::array<Slot, kConnections> slots_;
  std::mutex mutex_;
  int64_t turn_ = 0;
  std::condition_variable_any turn_passed_;
  std::stop_source stop_;
  std::exception_ptr failure_;
};

// The rest of the file in one answer: for a small file, or from a server that knows no ranges.
void fetch_in_one(const RemoteFile& remote, uint64_t size, PartialFile& partial) {
  const auto attempt = [&] {
    const uint64_t offset = partial.size();
    if (offset == size) return;
    std::optional<ProgressBar> progress;
    const auto append = [&](const HttpResponse& response, std::string_view bytes) {
      if (!progress) {
        if (response.status == 206) {
          check_range_start(remote, response, offset);
        } else {
          partial.clear();
        }
        progress.emplace(remote.name, size, ProgressBar::Unit::kBytes, partial.size());
      }
      if (bytes.size() > size - partial.size()) {
        partial.clear();
        fail("{} is longer than its listed {} bytes", remote.name, size);
      }
      partial.append(bytes);
      progress->advance(bytes.size());
    };
    remote.get(offset == 0 ? "" : fmt::format("{}-", offset), {}, append);
    if (partial.size() < size) fail<TransientError>("{} ended after {} of {} bytes", remote.name, partial.size(), size);
  };
  with_retries(remote.retries, attempt, [&] { return partial.size(); });
}

bool fetch_and_commit(const RemoteFile& remote, uint64_t size, PartialFile& partial) {
  try {
    if (size > range_bytes(size)) {
      ParallelRanges(remote, size, partial).run();
    } else {
      fetch_in_one(remote, size, partial);
    }
  } catch (const RangeIgnored&) {
    fetch_in_one(remote, size, partial);
  }
  return partial.commit_if_intact();
}

}  // namespace

void download_file(const RemoteFile& remote, const ListedFile& expected, const std::filesystem::path& target) {
  PartialFile partial(target, expected);
  const bool is_resumed = partial.size() > 0;
  if (fetch_and_commit(remote, expected.size, partial)) return;
  // Bytes kept from an earlier run may be the cause; otherwise the same download would fail the same way.
  if (is_resumed) {
    log_warning("the resumed {} does not match its checksum; starting afresh", remote.name);
    if (fetch_and_commit(remote, expected.size, partial)) return;
  }
  fail("{} from {} does not match its checksum, so it was discarded", remote.name, remote.repository);
}

uint64_t bytes_to_download(const ListedFile& expected, const std::filesystem::path& target) {
  std::error_code not_started;
  const uint64_t kept = std::filesystem::file_size(partial_path(target), not_started);
  return expected.size - (not_started || kept > expected.size ? 0 : kept);
}

std::string read_range(const RemoteFile& remote, uint64_t offset, uint64_t count) {
  std::string bytes;
  try {
    fetch_range(remote, offset, offset + count, {}, [&](std::string_view more) { bytes += more; });
    return bytes;
  } catch (const RangeIgnored&) {
    bytes.clear();
  }
  // Such a server starts at byte 0, and we hang up once we have enough.
  struct Enough : std::exception {};
  const auto attempt = [&] {
    bytes.clear();
    remote.get("", {}, [&](const HttpResponse& /*response*/, std::string_view more) {
      if ((bytes += more).size() >= offset + count) throw Enough();
    });
    fail<TransientError>("{} ended early, at byte {}", remote.name, bytes.size());
  };
  try {
    with_retries(remote.retries, attempt, [&] { return bytes.size(); });
  } catch (const Enough&) {
    bytes = bytes.substr(offset, count);
  }
  return bytes;
}

}  // namespace lockstep
