#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "formats/tensor.h"

namespace lockstep {

class MappedFile;

// A memory-mapped safetensors model. Its tensors point into the mappings, which copies of it share.
// Types are as stored: kF32, kF16, kBF16, kFp8, or kU8 for packed NVFP4 codes.
struct SafetensorsFiles {
  std::vector<std::filesystem::path> paths;
  TensorTable tensors;
  std::vector<std::shared_ptr<const MappedFile>> mappings;
};

// `path` is one file, or a folder with model.safetensors.index.json and its shards, or with model.safetensors.
SafetensorsFiles open_safetensors(const std::filesystem::path& path);

// Parses one file that lies in memory, adding its tensors to `tensors`. `file` is for messages.
void parse_safetensors(std::span<const uint8_t> bytes, std::string_view file, TensorTable& tensors);

}  // namespace lockstep
