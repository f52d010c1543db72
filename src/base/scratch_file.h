#pragma once

#include <cstdint>
#include <filesystem>
#include <span>

#include "base/files.h"

namespace lockstep {

// TMPDIR, or else /var/tmp, because /tmp often lies in memory.
std::filesystem::path scratch_folder();

// Fails unless `folder` can take a file of that size.
void require_scratch_room(const std::filesystem::path& folder, int64_t bytes);

// A file without a name, which is gone once the process is. It is written from start to end, and read as memory.
class ScratchFile {
 public:
  ScratchFile(const std::filesystem::path& folder, int64_t bytes);
  ScratchFile(const ScratchFile&) = delete;
  ScratchFile& operator=(const ScratchFile&) = delete;
  ~ScratchFile();

  void append(std::span<const uint8_t> bytes);
  // Threads may read side by side.
  void read(int64_t offset, std::span<uint8_t> to) const;

 private:
  File file_;
  const int64_t bytes_;
  uint8_t* mapped_ = nullptr;
};

}  // namespace lockstep
