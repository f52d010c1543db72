#include "base/scratch_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <system_error>

#include "base/error.h"
#include "base/units.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

// Where O_TMPFILE is not supported, the file has this name until it is unlinked a moment later.
fs::path passing_name(const fs::path& folder) { return folder / fmt::format("lockstep-{}.scratch", gettid()); }

}  // namespace

fs::path scratch_folder() {
  const char* chosen = std::getenv("TMPDIR");
  return chosen != nullptr && *chosen != '\0' ? chosen : "/var/tmp";
}

void require_scratch_room(const fs::path& folder, int64_t bytes) {
  std::error_code error;
  const fs::space_info space = fs::space(folder, error);
  if (!error && access((folder / ".").c_str(), W_OK) != 0) error = {errno, std::generic_category()};
  if (error || space.available < static_cast<uintmax_t>(bytes)) {
    fail("cannot write {} to {}: {}; set TMPDIR to a folder on a disk with room", format_bytes(bytes), folder.string(),
         error ? error.message() : fmt::format("only {} is free", format_bytes(static_cast<int64_t>(space.available))));
  }
}

ScratchFile::ScratchFile(const fs::path& folder, int64_t bytes)
    : file_(passing_name(folder), O_RDWR | O_TMPFILE), bytes_(bytes) {
  unlink(passing_name(folder).c_str());
  void* mapped = mmap(nullptr, bytes, PROT_READ, MAP_SHARED, file_.descriptor(), 0);
  if (mapped == MAP_FAILED) {
    fail("cannot map a file of {} in {}: {}", format_bytes(bytes), folder.string(),
         std::generic_category().message(errno));
  }
  mapped_ = static_cast<uint8_t*>(mapped);
}

ScratchFile::~ScratchFile() { munmap(mapped_, bytes_); }

void ScratchFile::append(std::span<const uint8_t> bytes) {
  file_.write({reinterpret_cast<const char*>(bytes.data()), bytes.size()});
}

void ScratchFile::read(int64_t offset, std::span<uint8_t> to) const {
  // One request for the whole range, where page faults would ask the disk piece by piece.
  posix_fadvise(file_.descriptor(), offset, std::ssize(to), POSIX_FADV_WILLNEED);
  std::memcpy(to.data(), mapped_ + offset, to.size());
}

}  // namespace lockstep
