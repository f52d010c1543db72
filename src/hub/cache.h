#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include "base/files.h"
#include "hub/listing.h"

namespace lockstep {

// One repository's folder in the Hugging Face cache, laid out and locked as huggingface_hub does it:
// blobs/CHECKSUM holds content, snapshots/COMMIT/PATH links to it and refs/REVISION names a commit.
// lockstep/COMMIT.json lists that commit's files. huggingface_hub keeps the same list in trees/, where it also means
// that all of them should be there; we fetch only some, so we read that one but never write it.
class RepositoryCache {
 public:
  RepositoryCache(const std::filesystem::path& root, const std::string& repository);

  const std::filesystem::path& folder() const { return folder_; }
  std::filesystem::path snapshot(const std::string& commit) const { return folder_ / "snapshots" / commit; }
  std::filesystem::path blob(const ListedFile& file) const { return folder_ / "blobs" / file.checksum(); }

  // Empty if the revision was never fetched.
  std::string commit_of(const std::string& revision) const;
  void set_commit(const std::string& revision, const std::string& commit) const;

  // Nothing if the files came from a client that saves none, as transformers does.
  std::optional<Listing> saved_listing(const std::string& commit) const;
  // The snapshot's files, without checksums.
  Listing present_files(const std::string& commit) const;
  void save_listing(const std::string& commit, const Listing& listing) const;

  // Whether the snapshot has the whole file, after linking it if its content is cached already.
  bool provide(const std::string& commit, const std::string& name, const ListedFile& file) const;

  // Fails if the disk cannot take `bytes` more.
  void require_space(uint64_t bytes) const;

  // Waits for any other process that is downloading `file`, and keeps others out while the result lives.
  std::unique_ptr<File> lock(const std::string& name, const ListedFile& file) const;

 private:
  std::filesystem::path folder_;
};

}  // namespace lockstep
