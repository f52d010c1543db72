#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "base/files.h"
#include "formats/gguf_metadata.h"
#include "formats/tensor.h"

namespace lockstep {

// Streams tensors into a model file, which appears under its name only once finish() succeeds.
class TensorWriter {
 public:
  static TensorWriter gguf(const std::filesystem::path& path, const GgufMetadata& metadata,
                           std::span<const TensorInfo> tensors);
  static TensorWriter safetensors(const std::filesystem::path& path, std::span<const TensorInfo> tensors);

  // The tensors' bytes in their declared order, in pieces of any size. Padding is added here.
  void write(std::span<const uint8_t> bytes);
  void finish();

 private:
  TensorWriter(const std::filesystem::path& path, std::string_view header, std::span<const TensorInfo> tensors,
               int64_t alignment);
  void close_full_tensors();

  std::unique_ptr<AtomicFileWriter> file_;
  std::vector<TensorInfo> tensors_;
  int64_t alignment_;
  size_t current_ = 0;
  int64_t written_ = 0;  // of the current tensor
};

}  // namespace lockstep
