#include "session/download_checks.h"

#include <algorithm>

#include "base/error.h"
#include "base/log.h"
#include "model/files/draft_file.h"
#include "model/files/folder.h"
#include "model/files/gguf.h"
#include "model/files/tensor_reader.h"
#include "model/vision/tower.h"
#include "text/bpe/readers.h"
#include "text/tokenizer.h"

namespace lockstep {
namespace {

GgufFile fetch_gguf_headers(const std::vector<HubFile>& parts) {
  GgufFile model;
  for (const HubFile& part : parts) fetch_gguf_header(part, model);
  return model;
}

void check_gguf(const std::vector<HubFile>& parts) {
  const auto [metadata, tensors] = fetch_gguf_headers(parts);
  const Tensor* embedding = tensors.find("token_embd.weight");
  const bool has_rows = embedding != nullptr && !embedding->shape.empty();
  const Model model = describe_gguf(metadata, has_rows ? static_cast<int>(embedding->shape[0]) : 1, parts[0].name);
  for (const Tensor& tensor : tensors.all()) {
    // The table refuses a type that we cannot read. Draft layers, after the others, may never be asked for.
    if (number_after("blk.", tensor.name) < model.description.draft_index()) tensors.at(tensor.name);
  }
  try {
    const Tokenizer tokenizer(read_gguf_vocabulary(metadata));
  } catch (const Error& error) {
    fail("{}: {}", parts[0].name, error.what());
  }
}

bool takes_mmproj(const HubFile& file) try {
  GgufFile header;
  fetch_gguf_header(file, header);
  return is_supported_mmproj(header.metadata);
} catch (const Error& error) {
  log_warning("leaving out {}: {}", file.name, error.what());
  return false;
}

void check_folder(const std::filesystem::path& folder) {
  describe_folder(folder);
  Tokenizer::load(folder);
}

bool takes_draft_head(const std::vector<HubFile>& parts, const HubFile& head) {
  const GgufFile model = fetch_gguf_headers(parts);
  if (has_draft_head(model)) return false;
  std::string obstacle;
  try {
    obstacle = draft_file_obstacle(model, fetch_gguf_headers({head}));
  } catch (const Error& error) {
    obstacle = error.what();
  }
  if (!obstacle.empty()) log_info("Leaving out {}: {}", head.name, obstacle);
  return obstacle.empty();
}

}  // namespace

DownloadChecks loader_checks(const TowerOptions& tower) {
  return {check_folder, check_gguf, takes_draft_head, tower.images && tower.mmproj.empty() ? takes_mmproj : nullptr};
}

// A header does not say how long it is, and its vocabulary can make that 20 MB.
std::string fetch_gguf_header(const HubFile& file, GgufFile& into) {
  std::string start;
  for (uint64_t wanted = 1 << 16;; wanted *= 4) {
    start += file.read(start.size(), std::min(wanted, file.size) - start.size());
    const std::span bytes(reinterpret_cast<const uint8_t*>(start.data()), start.size());
    auto metadata = parse_gguf_header(bytes, file.size, file.name, into.tensors);
    if (!metadata) continue;
    if (into.metadata.entries().empty()) into.metadata = std::move(*metadata);  // The first part's counts.
    return start;
  }
}

}  // namespace lockstep
