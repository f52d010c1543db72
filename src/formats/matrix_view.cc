#include "formats/matrix_view.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

#include "base/integers.h"
#include "formats/blocks.h"

namespace lockstep {
namespace {

template <class Block>
void decode_blocks(const uint8_t* block, std::span<float> out) {
  for (size_t first = 0; first < out.size(); first += Block::kValues, block += Block::kBytes) {
    for (int group = 0; group < Block::kValues / Block::kGroup; ++group) {
      const float scale = Block::scale(block, group);
      const float offset = Block::offset(block, group);
      for (int i = group * Block::kGroup; i < (group + 1) * Block::kGroup; ++i) {
        const float scaled = scale * static_cast<float>(Block::level(Block::code(block, i)));
        out[first + i] = Block::kHasOffset ? scaled + offset : scaled;
      }
    }
  }
}

void decode(DType type, const uint8_t* data, std::span<float> out) {
  const auto each = [&](auto value_at) {
    for (size_t i = 0; i < out.size(); ++i) out[i] = value_at(i);
  };
  switch (type) {
    case DType::kF32:
      return each([&](size_t i) { return load_unaligned<float>(data + 4 * i); });
    case DType::kF16:
      return each([&](size_t i) { return load_f16(data + 2 * i); });
    case DType::kBF16:
      return each([&](size_t i) { return load_bf16(data + 2 * i); });
    case DType::kFp8:
      return each([&](size_t i) { return e4m3_to_float(data[i]); });
    case DType::kU8:
      return each([&](size_t i) { return static_cast<float>(data[i]); });
    case DType::kNvfp4Planes:
      return each([&](size_t i) { return e2m1_to_float(data[i / 2] >> (i % 2 * 4)); });
    default:
      return visit_block_type(type, [&]<class Block>(Block) { decode_blocks<Block>(data, out); });
  }
}

int64_t value_bytes(const MatrixView& matrix) { return matrix.rows * row_bytes(matrix.type, matrix.cols); }

// Plans describe a matrix before it has data, so a type that always has a plane counts one even then.
int64_t scale_bytes(const MatrixView& matrix) {
  const ScalePlane& plane = matrix.scales;
  if (plane.data == nullptr && matrix.type != DType::kNvfp4Planes) return 0;
  return ceil_div<int64_t>(matrix.rows, plane.block_rows) * ceil_div<int64_t>(matrix.cols, plane.block_cols) *
         block_bytes(plane.type);
}

void release(const uint8_t* data, int64_t bytes) {
  // Only pages that lie wholly inside: a neighbour may be in use.
  const auto page = static_cast<int64_t>(sysconf(_SC_PAGESIZE));
  const int64_t lead = (page - static_cast<int64_t>(reinterpret_cast<uintptr_t>(data) % page)) % page;
  const int64_t length = (bytes - lead) / page * page;
  if (data != nullptr && length > 0) madvise(const_cast<uint8_t*>(data) + lead, length, MADV_DONTNEED);
}

}  // namespace

int64_t stored_bytes(const MatrixView& matrix) { return value_bytes(matrix) + scale_bytes(matrix); }

float plane_scale(const MatrixView& matrix, int row, int col) {
  const ScalePlane& plane = matrix.scales;
  if (plane.data == nullptr) return 1;
  const int64_t index =
      row / plane.block_rows * ceil_div<int64_t>(matrix.cols, plane.block_cols) + col / plane.block_cols;
  float scale = 0;
  decode(plane.type, plane.data + index * block_bytes(plane.type), {&scale, 1});
  return scale;
}

void dequantize_row(const MatrixView& matrix, int row, std::span<float> out) {
  out = out.first(matrix.cols);
  decode(matrix.type, matrix.data + row * row_bytes(matrix.type, matrix.cols), out);
  if (matrix.scales.data != nullptr) {
    for (int first = 0; first < matrix.cols; first += matrix.scales.block_cols) {
      const float scale = plane_scale(matrix, row, first);
      for (float& value : out.subspan(first, std::min(matrix.scales.block_cols, matrix.cols - first))) value *= scale;
    }
  }
  if (matrix.tensor_scale != 1) {
    for (float& value : out) value *= matrix.tensor_scale;
  }
}

void release_pages(const MatrixView& matrix) {
  if (!matrix.file_backed) return;
  release(matrix.data, value_bytes(matrix));
  release(matrix.scales.data, scale_bytes(matrix));
}

}  // namespace lockstep
