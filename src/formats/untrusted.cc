#include "formats/untrusted.h"

#include <algorithm>

#include "base/error.h"
#include "base/files.h"

namespace lockstep {

std::string quote(std::string_view text) {
  constexpr size_t kMaxShown = 120;
  std::string out = "'";
  for (const unsigned char byte : text.substr(0, kMaxShown)) {
    out += byte >= ' ' && byte < 0x7F ? std::string(1, static_cast<char>(byte)) : fmt::format("\\x{:02x}", byte);
  }
  return out + (text.size() > kMaxShown ? "...'" : "'");
}

void reject_placeholder(std::span<const uint8_t> bytes, std::string_view file) {
  std::string_view text(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  if (text.empty()) fail("{} is empty; download it again", file);
  refuse_lfs_pointer(file, text);
  if (text.starts_with("<!DOCTYPE") || text.starts_with("<!doctype") || text.starts_with("<html")) {
    fail("{} is a web page, not the model; download the file itself, or use `lockstep pull`", file);
  }
}

void check_ranges(std::vector<DataRange> ranges, uint64_t data_start, uint64_t file_bytes, std::string_view file) {
  std::stable_sort(ranges.begin(), ranges.end(), [](const auto& a, const auto& b) { return a.offset < b.offset; });
  const DataRange* previous = nullptr;
  for (const DataRange& range : ranges) {
    if (data_start > file_bytes || range.offset > file_bytes - data_start ||
        range.bytes > file_bytes - data_start - range.offset) {
      fail("{} is truncated: tensor {} reaches past its end, at {} bytes; download it again", file, quote(range.name),
           file_bytes);
    }
    if (range.bytes == 0) continue;
    if (previous != nullptr && range.offset < previous->offset + previous->bytes) {
      fail("{} is inconsistent: tensors {} and {} overlap", file, quote(previous->name), quote(range.name));
    }
    previous = &range;
  }
}

}  // namespace lockstep
