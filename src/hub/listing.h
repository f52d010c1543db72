#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>
#include "hub/hub.h"

namespace lockstep {

struct ListedFile {
  uint64_t size = 0;
  std::string git_id;    // SHA-1 of the file as a Git blob; for a large file, of its pointer
  std::string sha256;    // of a large file
  std::string xet_hash;  // only kept for huggingface_hub

  // The checksum of the content, which is also its name in the cache.
  const std::string& checksum() const { return sha256.empty() ? git_id : sha256; }
};

// A repository's files at one commit, by path. The readers below refuse a path or checksum that could leave the cache.
using Listing = std::map<std::string, ListedFile>;

bool is_commit_id(std::string_view text);

// The hub's answers about a revision and about its files.
std::string parse_commit(std::string_view json, std::string_view source);
void add_listing_page(std::string_view json, std::string_view source, Listing& listing);

// A listing as the cache keeps it, in huggingface_hub's format.
Listing read_cached_listing(const std::filesystem::path& path);
std::string format_cached_listing(const Listing& listing);

// The distinct files that a model.safetensors.index.json names.
std::vector<std::string> read_shard_names(const std::filesystem::path& index);

// The paths of the GGUF model that `reference` asks for, one per part and in order. With no quant named, that is the
// only model or the usual one. An Error lists what there is to choose from.
std::vector<std::string> choose_gguf(const Listing& listing, const HubReference& reference);

}  // namespace lockstep
