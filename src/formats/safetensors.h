#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string_view>

#include "formats/tensor.h"

namespace lockstep {

// The format's own limit, which we apply to an index too.
inline constexpr uint64_t kMaxSafetensorsHeaderBytes = 100'000'000;

// Maps a model into memory. `path` is one file, or a folder with model.safetensors, or with
// model.safetensors.index.json and its shards. Types are as stored: kF32, kF16, kBF16, kFp8, or kU8 for NVFP4 codes.
TensorTable open_safetensors(const std::filesystem::path& path);

// Parses one file that lies in memory, adding its tensors to `tensors`. `file` is for messages.
void parse_safetensors(std::span<const uint8_t> bytes, std::string_view file, TensorTable& tensors);

}  // namespace lockstep
