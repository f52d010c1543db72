#pragma once

#include <filesystem>
#include <functional>
#include <stop_token>
#include <string>

#include "hub/http.h"
#include "hub/listing.h"

namespace lockstep {

struct RemoteFile {
  std::string name;
  std::string repository;
  int retries = 0;
  // Makes one request, as http_get does, and throws unless it succeeds.
  std::function<void(const std::string& range, const std::stop_token& stop, const BodySink& sink)> get;
};

// Continues in TARGET.incomplete, and renames that to `target` once its size and checksum are those of `expected`.
// A large file comes as bounded ranges, several at once: the hub serves no answer of more than 50 GB.
void download_file(const RemoteFile& remote, const ListedFile& expected, const std::filesystem::path& target);
// What an earlier run left for download_file to fetch.
uint64_t bytes_to_download(const ListedFile& expected, const std::filesystem::path& target);

// `count` bytes from `offset` on, which must lie within the file. No checksum vouches for them.
std::string read_range(const RemoteFile& remote, uint64_t offset, uint64_t count);

}  // namespace lockstep
