#include "hub/partial_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <vector>

#include "base/error.h"

namespace lockstep {

PartialFile::PartialFile(const std::filesystem::path& target, ListedFile expected)
    : target_(target),
      expected_(std::move(expected)),
      file_(path_for(target), O_RDWR | O_CREAT | O_APPEND),
      digest_(EVP_MD_CTX_new(), &EVP_MD_CTX_free) {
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
  std::array<unsigned char, EVP_MAX_MD_SIZE> sum = {};
  unsigned sum_size = 0;
  EVP_DigestFinal_ex(digest_.get(), sum.data(), &sum_size);
  std::string hex;
  for (unsigned i = 0; i < sum_size; ++i) hex += fmt::format("{:02x}", sum[i]);
  if (hex != expected_.checksum()) {
    clear();
    return false;
  }
  file_.sync();
  std::filesystem::rename(path_for(target_), target_);
  return true;
}

void PartialFile::restart_digest() {
  const bool is_git_blob = expected_.sha256.empty();
  if (!digest_ || EVP_DigestInit_ex(digest_.get(), is_git_blob ? EVP_sha1() : EVP_sha256(), nullptr) != 1) {
    fail("OpenSSL cannot compute the download's checksum");
  }
  if (is_git_blob) digest(fmt::format("blob {}", expected_.size) + '\0');
}

void PartialFile::digest(std::string_view bytes) { EVP_DigestUpdate(digest_.get(), bytes.data(), bytes.size()); }

}  // namespace lockstep
