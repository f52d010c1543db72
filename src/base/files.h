#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>

namespace lockstep {

// An open file whose failures are Errors that name it.
class File {
 public:
  // `flags` are those of open(2).
  File(std::filesystem::path path, int flags);
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  int descriptor() const { return descriptor_; }
  uint64_t size() const;
  // Returns 0 at the end of the file.
  size_t read(std::span<char> buffer);
  void write(std::string_view bytes);
  void truncate(uint64_t size);
  void sync();

 private:
  std::filesystem::path path_;
  int descriptor_;
};

// A whole file, mapped read-only.
class MappedFile {
 public:
  explicit MappedFile(const std::filesystem::path& path);
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  size_t size() const { return size_; }
  std::span<const uint8_t> bytes() const { return {data_, size_}; }
  std::string_view text() const { return {reinterpret_cast<const char*>(data_), size_}; }

 private:
  uint8_t* data_ = nullptr;
  size_t size_ = 0;
};

// Writes beside `path` and gives the file its name in commit(). Without that call, nothing is left behind.
// A file that it replaces passes on its permissions.
class AtomicFileWriter {
 public:
  explicit AtomicFileWriter(std::filesystem::path path);
  ~AtomicFileWriter();

  void write(std::string_view bytes);
  void write(const void* data, size_t size) { write({static_cast<const char*>(data), size}); }
  void commit();

 private:
  std::filesystem::path path_;
  std::filesystem::path partial_path_;
  File file_;
  std::string buffer_;
};

void write_file(const std::filesystem::path& path, std::string_view bytes);

// The exact bytes. Pipes work too, and "-" is standard input.
std::string read_file(const std::filesystem::path& path);

enum class LineEnds : uint8_t { kNormalise, kKeep };

// A file as a user saved it, as valid UTF-8: no byte-order mark, UTF-16 and UTF-32 converted, CRLF and CR as LF.
std::string read_text_file(const std::filesystem::path& path, LineEnds line_ends = LineEnds::kNormalise);

// Throws, saying how to get the real file, if `content` is a Git LFS pointer.
void refuse_lfs_pointer(const std::filesystem::path& path, std::string_view content);

// Whether `name`, read from an untrusted listing, stays inside the folder that it is appended to.
bool stays_inside_folder(std::string_view name);

// Writes results to stdout and flushes them. A full disk is an Error.
void write_stdout(std::string_view text);

}  // namespace lockstep
