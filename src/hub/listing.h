#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep {

struct HubReference {
  std::string repository;  // owner/name
  std::string revision = "main";
  std::string quant;  // a name such as Q4_K_M, or a GGUF file's; may be empty
};

struct ListedFile {
  uint64_t size = 0;
  std::string git_id;    // SHA-1 of the file as a Git blob; for a large file, of its pointer
  std::string sha256;    // of a large file
  std::string xet_hash;  // only kept for huggingface_hub

  // The checksum of the content, which is also its name in the cache.
  const std::string& checksum() const { return sha256.empty() ? git_id : sha256; }
};

// A repository's files at one commit, by path.
using Listing = std::map<std::string, ListedFile>;

bool is_commit_id(std::string_view text);

// Refuses a path or checksum that could leave the cache. `source` is for the message.
void add_listed_file(const std::string& path, ListedFile file, std::string_view source, Listing& listing);

// The paths of the GGUF model that `reference` asks for, one per part and in order. With no quant named, that is the
// only model or the usual one. An Error lists what there is to choose from.
std::vector<std::string> choose_gguf(const Listing& listing, const HubReference& reference);

// What may follow the colon: a name for each GGUF model.
std::vector<std::string> gguf_names(const Listing& listing);

// The path of the file with the MTP head for the GGUF model whose first part is `model`; empty if there is none. For
// NAME-QUANT.gguf that is an mtp-NAME*.gguf: the one of the same quant, or else of the nearest number of bits.
std::string choose_draft_head(const Listing& listing, const std::string& model);

// An mmproj file at the top of the repository, in BF16, F16 or F32 if it can be; empty if there is none.
std::string choose_mmproj(const Listing& listing);

}  // namespace lockstep
