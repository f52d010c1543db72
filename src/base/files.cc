#include "base/files.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <cstdio>
#include <system_error>

#include <algorithm>
#include "base/error.h"
#include "base/strings.h"
#include "base/text_encoding.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr size_t kBufferBytes = size_t{1} << 16;

[[noreturn]] void fail_to(std::string_view action, const fs::path& path) {
  const bool is_full = errno == ENOSPC || errno == EDQUOT;
  fail("cannot {} {}: {}", action, path.string(),
       is_full ? "the disk is full; free some space and run again" : std::generic_category().message(errno));
}

fs::path partial_path_for(const fs::path& path) {
  static std::atomic<int> count = 0;
  std::error_code ignored;
  if (fs::exists(path, ignored) && !fs::is_regular_file(path, ignored)) {
    fail("cannot write {}: it is not a regular file", path.string());
  }
  if (path.has_parent_path() && !fs::is_directory(path.parent_path(), ignored)) {
    fail("cannot write {}: there is no folder {}", path.string(), path.parent_path().string());
  }
  return fmt::format("{}.{}-{}.partial", path.string(), getpid(), count++);
}

// With O_TMPFILE the file has no name yet, so a killed process leaves nothing. Where that cannot be had, it is `path`.
int open_descriptor(const fs::path& path, int flags) {
  if ((flags & O_TMPFILE) != O_TMPFILE) return open(path.c_str(), flags | O_CLOEXEC, 0666);
  if (access("/proc/self/fd", X_OK) == 0) {
    const int nameless = open((path.parent_path() / ".").c_str(), flags | O_CLOEXEC, 0666);
    if (nameless >= 0) return nameless;
  }
  return open_descriptor(path, (flags & ~O_TMPFILE) | O_CREAT | O_TRUNC);
}

}  // namespace

File::File(fs::path path, int flags) : path_(std::move(path)), descriptor_(open_descriptor(path_, flags)) {
  if (descriptor_ < 0) fail_to((flags & O_ACCMODE) == O_RDONLY ? "read" : "write", path_);
}

File::~File() { close(descriptor_); }

uint64_t File::size() const {
  struct stat status = {};
  if (fstat(descriptor_, &status) != 0) fail_to("read", path_);
  if (!S_ISREG(status.st_mode)) fail("cannot read {}: it is not a regular file", path_.string());
  return status.st_size;
}

size_t File::read(std::span<char> buffer) {
  while (true) {
    const ssize_t count = ::read(descriptor_, buffer.data(), buffer.size());
    if (count >= 0) return count;
    if (errno != EINTR) fail_to("read", path_);
  }
}

void File::write(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = ::write(descriptor_, bytes.data(), bytes.size());
    if (count < 0 && errno != EINTR) fail_to("write", path_);
    if (count > 0) bytes.remove_prefix(count);
  }
}

void File::truncate(uint64_t size) {
  if (ftruncate(descriptor_, static_cast<off_t>(size)) != 0) fail_to("write", path_);
}

void File::sync() {
  if (fsync(descriptor_) != 0 && errno != EINVAL) fail_to("write", path_);
}

MappedFile::MappedFile(const fs::path& path) {
  const File file(path, O_RDONLY | O_NONBLOCK);  // opening a pipe would otherwise wait for its writer
  size_ = file.size();
  if (size_ == 0) return;
  void* mapping = mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, file.descriptor(), 0);
  if (mapping == MAP_FAILED) fail_to("map", path);
  data_ = static_cast<uint8_t*>(mapping);
}

MappedFile::~MappedFile() {
  if (data_ != nullptr) munmap(data_, size_);
}

AtomicFileWriter::AtomicFileWriter(fs::path path)
    : path_(std::move(path)), partial_path_(partial_path_for(path_)), file_(partial_path_, O_WRONLY | O_TMPFILE) {
  if (struct stat status = {}; stat(path_.c_str(), &status) == 0) fchmod(file_.descriptor(), status.st_mode & 0777);
}

AtomicFileWriter::~AtomicFileWriter() { unlink(partial_path_.c_str()); }

void AtomicFileWriter::write(std::string_view bytes) {
  if (buffer_.size() + bytes.size() <= kBufferBytes) {
    buffer_ += bytes;
    return;
  }
  file_.write(buffer_);
  buffer_.clear();
  file_.write(bytes);
}

void AtomicFileWriter::commit() {
  file_.write(buffer_);
  buffer_.clear();
  file_.sync();
  if (struct stat status = {}; fstat(file_.descriptor(), &status) == 0 && status.st_nlink == 0) {
    const std::string nameless = fmt::format("/proc/self/fd/{}", file_.descriptor());
    unlink(partial_path_.c_str());
    if (linkat(AT_FDCWD, nameless.c_str(), AT_FDCWD, partial_path_.c_str(), AT_SYMLINK_FOLLOW) != 0) {
      fail_to("write", path_);
    }
  }
  if (rename(partial_path_.c_str(), path_.c_str()) != 0) fail_to("write", path_);
}

void write_file(const fs::path& path, std::string_view bytes) {
  AtomicFileWriter writer(path);
  writer.write(bytes);
  writer.commit();
}

std::string read_file(const fs::path& path) {
  File file(path == "-" ? "/dev/stdin" : path, O_RDONLY);
  std::string content;
  std::array<char, kBufferBytes> buffer;
  while (const size_t count = file.read(buffer)) content.append(buffer.data(), count);
  return content;
}

std::string read_text_file(const fs::path& path, LineEnds line_ends) {
  std::string text = decode_text(read_file(path), path.string());
  if (line_ends == LineEnds::kNormalise) normalise_line_ends(text);
  return text;
}

void refuse_lfs_pointer(const fs::path& path, std::string_view content) {
  if (!content.starts_with("version https://git-lfs.")) return;
  fail("{} is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder, or use hf:owner/repo",
       path.string());
}

bool stays_inside_folder(std::string_view name) {
  if (name.find_first_of(std::string_view("\\\0", 2)) != std::string_view::npos) return false;
  return std::ranges::none_of(split(name, '/'), [](auto part) { return part.empty() || part == "." || part == ".."; });
}

void write_stdout(std::string_view text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0) {
    fail_to("write", "the output");
  }
}

}  // namespace lockstep
