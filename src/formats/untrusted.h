#pragma once

// What both readers need for files that may be anything.

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "formats/tensor.h"

namespace lockstep {

// Text from a file, made fit for a message: in quotes, shortened, with control characters escaped.
std::string quote(std::string_view text);

// Names what a failed download often leaves in a model's place: nothing, a Git LFS pointer or a web page.
void reject_placeholder(std::span<const uint8_t> bytes, std::string_view file);

// A tensor as a header lists it. The offset counts from the start of the file's data section.
struct ListedTensor {
  Tensor tensor;
  uint64_t offset = 0;
  uint64_t bytes = 0;
};

// Adds a file's tensors to `table`, unless they overlap or reach past its end. They get data if `bytes` is all of it.
void place_tensors(std::vector<ListedTensor> listed, std::span<const uint8_t> bytes, uint64_t data_start,
                   uint64_t file_bytes, std::string_view file, TensorTable& table);

}  // namespace lockstep
