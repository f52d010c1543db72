#include "formats/mxfp4_repacker.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "formats/traits.h"

namespace lockstep {
namespace {

constexpr int64_t kCodeBytes = Mxfp4::kValues / 2;

// GGUF pairs value i with value i + 16.
void write_block(const uint8_t* codes, uint8_t scale, uint8_t* block) {
  std::array<uint8_t, kCodeBytes> pairs;
  for (size_t i = 0; i < pairs.size() / 2; ++i) {
    pairs[2 * i] = (codes[i] & 15) | codes[8 + i] << 4;
    pairs[2 * i + 1] = codes[i] >> 4 | (codes[8 + i] & 0xF0);
  }
  block[0] = scale;
  std::memcpy(block + 1, pairs.data(), pairs.size());
}

}  // namespace

MatrixView Mxfp4Repacker::view() const {
  return {.type = DType::kMxfp4, .rows = rows_, .cols = cols_, .file_backed = tensors_.file_backed, .repacker = this};
}

int64_t Mxfp4Repacker::first_block(int row) const {
  return (tensors_.first_row + int64_t{row} * tensors_.row_step) * (cols_ / Mxfp4::kValues);
}

void Mxfp4Repacker::read_rows(int first, int count, uint8_t* out) const {
  for (int row = first; row < first + count; ++row) {
    const int64_t start = first_block(row);
    for (int64_t block = start; block < start + cols_ / Mxfp4::kValues; ++block, out += Mxfp4::kBytes) {
      write_block(tensors_.codes + block * kCodeBytes, tensors_.scales[block], out);
    }
  }
}

void Mxfp4Repacker::release_pages(int end) const {
  const int64_t blocks = first_block(std::max(end - 1, 0)) - first_block(0);
  release_bytes({tensors_.codes + first_block(0) * kCodeBytes, static_cast<size_t>(blocks * kCodeBytes)});
  release_bytes({tensors_.scales + first_block(0), static_cast<size_t>(blocks)});
}

}  // namespace lockstep
