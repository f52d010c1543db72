#include "session/download_checks.h"

#include <algorithm>

#include "base/error.h"
#include "formats/gguf.h"
#include "model/files/open.h"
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
  try {
    const Tokenizer tokenizer(read_gguf_vocabulary(metadata));
  } catch (const Error& error) {
    fail("{}: {}", parts[0].name, error.what());
  }
}

void check_folder(const std::filesystem::path& folder) { Tokenizer::load(folder); }

}  // namespace

DownloadChecks loader_checks() { return {check_folder, check_gguf}; }

}  // namespace lockstep
