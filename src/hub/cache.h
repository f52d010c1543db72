#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "base/files.h"
#include "hub/listing.h"

namespace lockstep {

// One repository's folder in the Hugging Face cache, laid out and locked as huggingface_hub does it:
// blobs/CHECKSUM holds content, snapshots/COMMIT/PATH links to it, refs/REVISION names a commit, and
// trees/COMMIT.json lists that commit's files.
class RepositoryCache {
 public:
  RepositoryCache(const std::filesystem::path& root, const std::string& repository);

  std::filesystem::path snapshot(const std::string& commit) const { return folder_ / "snapshots" / commit; }
  std::filesystem::path blob(const ListedFile& file) const { return folder_ / "blobs" / file.checksum(); }

  // Empty if the revision was never fetched.
  std::string commit_of(const std::string& revision) const;
  void set_commit(const std::string& revision, const std::string& commit) const;

  // The saved listing. Older clients save none; then it is the snapshot's files, without checksums.
  Listing listing(const std::string& commit) const;
  void save_listing(const std::string& commit, const Listing& listing) const;

  // Whether the snapshot has the whole file, after linking it if its content is cached already.
  bool provide(const std::string& commit, const std::string& name, const ListedFile& file) const;

  // Fails if the disk cannot take `bytes` more.
  void require_space(uint64_t bytes) const;

  // Waits for any other process that is downloading `file`, and keeps others out while the result lives.
  std::unique_ptr<File> lock(const std::string& name, const ListedFile& file) const;

 private:
  std::filesystem::path listing_path(const std::string& commit) const;

  std::filesystem::path folder_;
};

}  // namespace lockstep
