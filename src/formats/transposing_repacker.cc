#include "formats/transposing_repacker.h"

#include <algorithm>
#include <cstring>

namespace lockstep {

MatrixView TransposingRepacker::view() const {
  return {
      .type = stored_.type, .rows = rows_, .cols = stored_.rows, .file_backed = stored_.file_backed, .repacker = this};
}

// A band of stored rows at a time, whose lines then stay in the cache from one column to the next.
template <int kBytes>
void TransposingRepacker::read_values(int first, int count, uint8_t* out) const {
  constexpr int64_t kBandRows = 64;
  for (int64_t band = 0; band < stored_.rows; band += kBandRows) {
    const int64_t end = std::min<int64_t>(band + kBandRows, stored_.rows);
    for (int64_t row = 0; row < count; ++row) {
      const uint8_t* column = stored_.data + (first_ + (first + row) * step_) * kBytes;
      for (int64_t i = band; i < end; ++i) {
        std::memcpy(out + (row * stored_.rows + i) * kBytes, column + i * stored_.cols * kBytes, kBytes);
      }
    }
  }
}

void TransposingRepacker::read_rows(int first, int count, uint8_t* out) const {
  stored_.type == DType::kF32 ? read_values<4>(first, count, out) : read_values<2>(first, count, out);
}

// Every row lies on all the pages.
void TransposingRepacker::release_pages(int end) const {
  if (end == rows_) lockstep::release_pages(stored_);
}

}  // namespace lockstep
