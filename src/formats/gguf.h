#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string_view>

#include "formats/gguf_metadata.h"
#include "formats/tensor.h"

namespace lockstep {

struct GgufFile {
  GgufMetadata metadata;
  TensorTable tensors;
};

// Maps a model into memory. Given any part of a split model, it opens them all.
GgufFile open_gguf(const std::filesystem::path& path);

// The metadata alone (of the first part, if split). Nothing about the tensors can make it fail.
GgufMetadata read_gguf_metadata(const std::filesystem::path& path);

// Parses one part that lies in memory, adding its tensors to `tensors` unless that is null. `file` is for messages.
GgufMetadata parse_gguf(std::span<const uint8_t> bytes, std::string_view file, TensorTable* tensors);

// The same from the first bytes of a part of `file_size` bytes, so the tensors get no data. Returns nothing, and adds
// nothing, if the header reaches past `start`.
std::optional<GgufMetadata> parse_gguf_header(std::span<const uint8_t> start, uint64_t file_size, std::string_view file,
                                              TensorTable& tensors);

}  // namespace lockstep
