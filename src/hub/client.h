#pragma once

#include <string>
#include <utility>

#include "hub/file_download.h"
#include "hub/http.h"
#include "hub/listing.h"
#include "hub/settings.h"

namespace lockstep {

// One repository on the hub.
class HubClient {
 public:
  HubClient(HubSettings settings, HubReference reference)
      : settings_(std::move(settings)), reference_(std::move(reference)) {}

  std::string fetch_commit() const;
  Listing fetch_listing(const std::string& commit) const;
  RemoteFile remote_file(const std::string& commit, const std::string& name) const;

 private:
  std::string fetch_text(const std::string& url, HttpResponse& response) const;
  void check_status(const HttpResponse& response, const std::string& subject) const;

  HubSettings settings_;
  HubReference reference_;
};

}  // namespace lockstep
