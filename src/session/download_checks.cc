#include "session/download_checks.h"

#include <algorithm>

#include "base/error.h"
#include "formats/gguf.h"
#include "model/files/folder.h"
#include "model/files/gguf.h"
#include "model/files/tensor_reader.h"
#include "text/bpe/readers.h"
#include "text/tokenizer.h"

namespace lockstep {
namespace {

// A header does not say how long it is, and its vocabulary can make that 20 MB.
GgufMetadata fetch_gguf_header(const HubFile& file, TensorTable& tensors) {
  std::string start;
  for (uint64_t wanted = 1 << 16;; wanted *= 4) {
    start += file.read(start.size(), std::min(wanted, file.size) - start.size());
    const std::span bytes(reinterpret_cast<const uint8_t*>(start.data()), start.size());
    if (auto metadata = parse_gguf_header(bytes, file.size, file.name, tensors)) return std::move(*metadata);
  }
}

void check_gguf(const std::vector<HubFile>& parts) {
  TensorTable tensors;
  const GgufMetadata metadata = fetch_gguf_header(parts[0], tensors);
  for (const HubFile& part : std::span(parts).subspan(1)) fetch_gguf_header(part, tensors);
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

void check_folder(const std::filesystem::path& folder) {
  describe_folder(folder);
  Tokenizer::load(folder);
}

}  // namespace

DownloadChecks loader_checks() { return {check_folder, check_gguf}; }

}  // namespace lockstep
