#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "hub/cache.h"
#include "hub/client.h"
#include "hub/hub.h"

namespace lockstep {

// The files of one model at one commit, in the cache's snapshot folder.
class Snapshot {
 public:
  Snapshot(const HubReference& reference, const RepositoryCache& cache, std::string commit, Listing listing);

  // Fetches whatever is not cached, and returns the model's path.
  std::filesystem::path download(const HubClient& client, HubFiles files, const DownloadChecks& checks) const;

  // The model's path, or an Error if its weights or its vocabulary are not cached. Other programs and earlier
  // releases leave out small files that we read; `client`, unless it is null, fetches those.
  std::filesystem::path open(const HubClient* client, HubFiles files) const;

 private:
  using Names = std::vector<std::string>;

  bool is_folder() const;
  Names gguf_parts(HubFiles files) const;
  Names essential_texts() const;
  Names optional_texts() const;
  Names extra_templates() const;
  // The shards, once their index is cached.
  Names folder_weights() const;

  Names absent(const Names& names) const;
  void require(const Names& names) const;
  void fetch(const HubClient& client, const Names& names) const;
  void note_absent_templates() const;

  const HubReference& reference_;
  const RepositoryCache& cache_;
  std::string commit_;
  Listing listing_;
  std::filesystem::path folder_;
};

}  // namespace lockstep
