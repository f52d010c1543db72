// What the Hugging Face cache holds, whichever program put it there.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "hub/listing.h"

namespace lockstep {

struct CachedModel {
  std::string repository;
  std::filesystem::path folder;
  uint64_t bytes = 0;                // of all revisions and unfinished downloads
  std::vector<std::string> weights;  // "safetensors", and the name of each GGUF model
};

// By name.
std::vector<CachedModel> cached_models(const std::filesystem::path& cache);

// Removes a whole repository, or with `one_revision` or a quant only those files. Returns the bytes that this frees.
uint64_t remove_cached_model(const std::filesystem::path& cache, const HubReference& reference, bool one_revision);

}  // namespace lockstep
