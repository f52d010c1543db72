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

void place_tensors(std::vector<ListedTensor> listed, std::span<const uint8_t> bytes, uint64_t data_start,
                   uint64_t file_bytes, std::string_view file, TensorTable& table) {
  std::vector<const ListedTensor*> by_offset;
  for (const ListedTensor& entry : listed) by_offset.push_back(&entry);
  std::ranges::stable_sort(by_offset, {}, &ListedTensor::offset);
  const ListedTensor* previous = nullptr;
  for (const ListedTensor* entry : by_offset) {
    const auto& [tensor, offset, size] = *entry;
    if (data_start > file_bytes || offset > file_bytes - data_start || size > file_bytes - data_start - offset) {
      fail("{} is truncated: tensor {} reaches past its end, at {} bytes; download it again", file, quote(tensor.name),
           file_bytes);
    }
    if (size == 0) continue;
    if (previous != nullptr && offset < previous->offset + previous->bytes) {
      fail("{} is inconsistent: tensors {} and {} overlap", file, quote(previous->tensor.name), quote(tensor.name));
    }
    previous = entry;
  }
  for (auto& [tensor, offset, size] : listed) {
    if (bytes.size() == file_bytes) tensor.data = bytes.data() + data_start + offset;
    table.add(std::move(tensor), file);
  }
}

}  // namespace lockstep
