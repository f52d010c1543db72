#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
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
  // Whether a file with an MTP head is of use to the model. Without this, none is downloaded.
  std::function<bool(const std::vector<HubFile>& parts, const HubFile& head)> takes_draft_head;
  // Whether an mmproj file holds a vision tower that can run. Without this, none is downloaded.
  std::function<bool(const HubFile& file)> takes_mmproj;
};

// A model whose weights have not all been downloaded.
struct HubModel {
  std::string repository;
  std::filesystem::path folder;  // has everything but the weights; empty for GGUF
  std::vector<HubFile> weights;  // for GGUF, the parts and then any mmproj file
  std::optional<HubFile> draft_head;
  uint64_t bytes_to_download = 0;
};

// The local path of a MODEL argument. hf:owner/repo[@revision][:quant] is downloaded into the Hugging Face cache
// unless it is all there, in which case the network is not needed. So is the same without hf:, unless `owner` exists
// here or `repo` ends like a model's file. Any other argument comes back as it is.
std::string resolve_model(const std::string& model, HubFiles files, const DownloadChecks& checks = {});

// As resolve_model, but where that would download weights, this calls `look` and returns nothing.
std::optional<std::string> preview_model(const std::string& model, const DownloadChecks& checks,
                                         const std::function<void(const HubModel&)>& look);

// The path of an mtp-*.gguf that lies with the GGUF file `model` and is named after it; empty if there is none.
std::string find_draft_head(const std::string& model);

// Downloads whatever has changed on the hub since the model was cached, and returns its path.
std::string pull_model(const std::string& reference, const DownloadChecks& checks);

}  // namespace lockstep
