#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep {

enum class HubFiles : uint8_t {
  kAll,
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

struct HubReference {
  std::string repository;  // owner/name
  std::string revision = "main";
  std::string quant;  // a name such as Q4_K_M, or a GGUF file's; may be empty
};

// Reads hf:owner/repo[@revision][:quant], or throws a UsageError. Every part is safe in a path.
HubReference parse_hub_reference(std::string_view text);

// Whether `model` has the form hf:owner/repo[@revision][:quant].
bool is_hub_reference(std::string_view model);

// The local path of a MODEL argument. A hub reference is downloaded into the Hugging Face cache unless it is all
// there, in which case the network is not needed. Any other argument comes back as it is.
std::string resolve_model(const std::string& model, HubFiles files, const DownloadChecks& checks = {});

// Downloads whatever has changed on the hub since the model was cached, and returns its path.
std::string pull_model(const std::string& reference, const DownloadChecks& checks);

}  // namespace lockstep
