#pragma once

#include <openssl/sha.h>

#include <filesystem>
#include <string_view>

#include "base/files.h"
#include "hub/listing.h"

namespace lockstep {

// A download in progress: the start of the file, without gaps. Its name comes from the content's checksum, so a file
// that changed on the hub starts afresh.
class PartialFile {
 public:
  PartialFile(const std::filesystem::path& target, ListedFile expected);
  ~PartialFile();

  static std::filesystem::path path_for(const std::filesystem::path& target);

  uint64_t size() const { return size_; }
  void append(std::string_view bytes);
  void clear();
  // Renames the file to its target if the checksum matches, and clears it if not.
  bool commit_if_intact();

 private:
  bool is_git_blob() const { return expected_.sha256.empty(); }
  void restart_digest();
  void digest(std::string_view bytes);

  std::filesystem::path target_;
  ListedFile expected_;
  File file_;
  uint64_t size_ = 0;
  SHA_CTX git_digest_ = {};  // for a file that the listing gives no SHA-256 of
  SHA256_CTX digest_ = {};
};

}  // namespace lockstep
