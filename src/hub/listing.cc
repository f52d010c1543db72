#include "hub/listing.h"

#include <nlohmann/json.hpp>
#include <set>

#include "base/error.h"
#include "base/files.h"
#include "base/json.h"

namespace lockstep {
namespace {

constexpr int kCachedListingVersion = 1;

bool is_hex(std::string_view text, size_t digits) {
  return text.size() == digits && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

template <class Reader>
auto read_fields(std::string_view source, const Reader& read) {
  try {
    return read();
  } catch (const Json::exception& error) {
    fail("{} does not have the expected fields: {}", source, error.what());
  }
}

void add_file(const std::string& path, ListedFile file, std::string_view source, Listing& listing) {
  if (!stays_inside_folder(path)) fail("{} names '{}', a path outside its folder", source, path);
  // The hub lists a gated repository to anyone, with stars in place of the checksums.
  if (file.checksum().starts_with('*')) {
    fail("{} hides its checksums, so the model is gated: accept its terms on its page and set HF_TOKEN", source);
  }
  if (!is_hex(file.checksum(), file.sha256.empty() ? 40 : 64)) fail("{} has no valid checksum for {}", source, path);
  listing[path] = std::move(file);
}

}  // namespace

bool is_commit_id(std::string_view text) { return is_hex(text, 40); }

std::string parse_commit(std::string_view json, std::string_view source) {
  std::string commit = read_fields(source, [&] { return parse_json(json, source).at("sha").get<std::string>(); });
  if (!is_commit_id(commit)) fail("{} has no valid commit id", source);
  return commit;
}

void add_listing_page(std::string_view json, std::string_view source, Listing& listing) {
  read_fields(source, [&] {
    for (const Json& entry : parse_json(json, source)) {
      if (entry.at("type") != "file") continue;
      ListedFile file = {entry.at("size"), entry.at("oid"), "", entry.value("xetHash", "")};
      if (entry.contains("lfs") && !entry["lfs"].is_null()) file.sha256 = entry["lfs"].at("oid");
      add_file(entry.at("path"), std::move(file), source, listing);
    }
  });
}

Listing read_cached_listing(const std::filesystem::path& path) {
  const Json tree = read_json_file(path);
  Listing listing;
  read_fields(path.string(), [&] {
    if (tree.at("format_version") != kCachedListingVersion) fail("{} is in a newer format", path.string());
    for (const auto& [name, entry] : tree.at("files").items()) {
      add_file(name, {entry.at("size"), entry.at("blob_id"), entry.value("lfs_sha256", "")}, path.string(), listing);
    }
  });
  return listing;
}

std::string format_cached_listing(const Listing& listing) {
  Json::object_t files;
  for (const auto& [name, file] : listing) {
    Json entry = {{"size", file.size}, {"blob_id", file.git_id}};
    if (!file.sha256.empty()) entry.update({{"lfs_sha256", file.sha256}, {"lfs_size", file.size}});
    if (!file.xet_hash.empty()) entry["xet_hash"] = file.xet_hash;
    files.emplace_back(name, std::move(entry));
  }
  return dump_json({{"format_version", kCachedListingVersion}, {"files", std::move(files)}}, 1);
}

std::vector<std::string> read_shard_names(const std::filesystem::path& index) {
  const Json content = read_json_file(index);
  std::set<std::string> names;
  read_fields(index.string(), [&] {
    for (const Json& shard : content.at("weight_map")) names.insert(shard.get<std::string>());
  });
  return {names.begin(), names.end()};
}

}  // namespace lockstep
