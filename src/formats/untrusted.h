#pragma once

// What both readers need for files that may be anything.

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep {

// Text from a file, made fit for a message: in quotes, shortened, with control characters escaped.
std::string quote(std::string_view text);

// Names what a failed download often leaves in a model's place: nothing, a Git LFS pointer or a web page.
void reject_placeholder(std::span<const uint8_t> bytes, std::string_view file);

// Where a tensor lies, counted from the start of the file's data section.
struct DataRange {
  std::string name;
  uint64_t offset = 0;
  uint64_t bytes = 0;
};

// Rejects ranges that overlap or that reach past the end of the file.
void check_ranges(std::vector<DataRange> ranges, uint64_t data_start, uint64_t file_bytes, std::string_view file);

}  // namespace lockstep
