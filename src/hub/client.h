#pragma once

#include <filesystem>
#include <string>

#include "hub/file_download.h"
#include "hub/http.h"
#include "hub/listing.h"
#include "hub/reference.h"
#include "hub/settings.h"

namespace lockstep {

// One repository on the hub.
class HubClient {
 public:
  HubClient(HubSettings settings, HubReference reference);

  std::string fetch_commit() const;
  Listing fetch_listing(const std::string& commit) const;

  // Continues in TARGET.incomplete, and renames that to `target` once its size and checksum are those of `file`.
  void download(const std::string& commit, const std::string& name, const ListedFile& file,
                const std::filesystem::path& target) const;

  // `count` bytes from `offset` on, which must lie within the file. No checksum vouches for them.
  std::string read(const std::string& commit, const std::string& name, uint64_t offset, uint64_t count) const;

 private:
  RemoteFile remote_file(const std::string& commit, const std::string& name) const;
  std::string fetch_text(const std::string& url, HttpResponse& response) const;
  void check_status(const HttpResponse& response, const std::string& subject) const;

  HubSettings settings_;
  HubReference reference_;
};

}  // namespace lockstep
