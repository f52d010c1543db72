#include "hub/listing.h"

#include <nlohmann/json.hpp>
#include <set>

#include "base/error.h"
#include "base/field.h"
#include "base/files.h"

namespace lockstep {
namespace {

constexpr int kCachedListingVersion = 1;

bool is_hex(std::string_view text, size_t digits) {
  return text.size() == digits && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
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
  std::string commit = Field(parse_json(json, source), std::string(source))["sha"].string();
  if (!is_commit_id(commit)) fail("{} has no valid commit id", source);
  return commit;
}

void add_listing_page(std::string_view json, std::string_view source, Listing& listing) {
  const Field page(Json::object({{"files", parse_json(json, source)}}), std::string(source));
  for (const Field& entry : page["files"].items()) {
    if (entry["type"].string() != "file") continue;
    const std::string sha256 = entry["lfs"] ? entry["lfs"]["oid"].string() : "";
    add_file(entry["path"].string(),
             {entry["size"].bits(), entry["oid"].string(), sha256, entry["xetHash"].string_or("")}, source, listing);
  }
}

Listing read_cached_listing(const std::filesystem::path& path) {
  const Field tree = Field::read(path);
  if (tree["format_version"].integer_or(0) != kCachedListingVersion || !tree["files"]) tree.refuse("unknown format");
  Listing listing;
  for (const auto& [name, entry] : tree["files"].members()) {
    add_file(name, {entry["size"].bits(), entry["blob_id"].string(), entry["lfs_sha256"].string_or("")}, path.string(),
             listing);
  }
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
  const Field weight_map = Field::read(index)["weight_map"];
  if (!weight_map) weight_map.refuse("is missing");
  std::set<std::string> names;
  for (const auto& [tensor, shard] : weight_map.members(SIZE_MAX)) names.insert(shard.string());
  return {names.begin(), names.end()};
}

}  // namespace lockstep
