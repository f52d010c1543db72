#include "hub/partial_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <vector>

#include <fmt/format.h>
#include "base/error.h"

namespace lockstep {
namespace {

// In a shared cache, what another user left may be closed to us, and then we start afresh.
std::filesystem::path writable(const std::filesystem::path& path) {
  if (access(path.c_str(), R_OK | W_OK) != 0) unlink(path.c_str());
  return path;
}

}  // namespace

PartialFile::PartialFile(const std::filesystem::path& target, ListedFile expected)
    : target_(target), expected_(std::move(expected)), file_(writable(path_for(target)), O_RDWR | O_CREAT | O_APPEND) {
  if (file_.size() > expected_.size) file_.truncate(0);
  restart_digest();
  std::vector<char> buffer(size_t{1} << 20);
  while (const size_t count = file_.read(buffer)) {
    digest({buffer.data(), count});
    size_ += count;
  }
}

PartialFile::~PartialFile() {
  if (size_ == 0) unlink(path_for(target_).c_str());
}

std::filesystem::path PartialFile::path_for(const std::filesystem::path& target) {
  return target.string() + ".incomplete";
}

void PartialFile::append(std::string_view bytes) {
  file_.write(bytes);
  digest(bytes);
  size_ += bytes.size();
}

void PartialFile::clear() {
  file_.truncate(0);
  size_ = 0;
  restart_digest();
}

bool PartialFile::commit_if_intact() {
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
  std::filesystem::rename(path_for(target_), target_);
  return true;
}

void PartialFile::restart_digest() {
  SHA1_Init(&git_digest_);
  SHA256_Init(&digest_);
  if (is_git_blob()) digest(fmt::format("blob {}", expected_.size) + '\0');
}

void PartialFile::digest(std::string_view bytes) {
  if (is_git_blob()) {
    SHA1_Update(&git_digest_, bytes.data(), bytes.size());
  } else {
    SHA256_Update(&digest_, bytes.data(), bytes.size());
  }
}

}  // namespace lockstep
