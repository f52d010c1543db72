#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

namespace lockstep {

enum class HubFiles : uint8_t {
  kAll,
  kWithoutMmproj,
  kTextOnly,  // the tokenizer, chat template and configs; for GGUF, the first part, which holds them
};

// A file that has not been downloaded.
struct HubFile {
  std::string name;
  uint64_t size = 0;
  std::function<std::string(uint64_t offset, uint64_t count)> read;
};

// Called before any weights are downloaded, to throw if the model would not open.
struct DownloadChecks {
  std::function<void(const std::filesystem::path& folder)> folder;  // which has everything but the weights
  std::function<void(const std::vector<HubFile>& parts)> gguf;
};

// The local path of a MODEL argument. hf:owner/repo[@revision][:quant] is downloaded into the Hugging Face cache
// unless it is all there, in which case the network is not needed. So is the same without hf:, unless `owner` exists
// here or `repo` ends like a model's file. Any other argument comes back as it is.
std::string resolve_model(const std::string& model, HubFiles files, const DownloadChecks& checks = {});

// Downloads whatever has changed on the hub since the model was cached, and returns its path.
std::string pull_model(const std::string& reference, const DownloadChecks& checks);

}  // namespace lockstep
