#include "formats/matrix_view.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <tuple>

#include "base/error.h"
#include "base/integers.h"
#include "formats/repacker.h"
#include "formats/traits.h"

namespace lockstep {
namespace {

template <BlockFormat Block>
void decode_as(Block /*format*/, const uint8_t* block, std::span<float> out) {
  for (size_t first = 0; first < out.size(); first += Block::kValues, block += Block::kBytes) {
    for (int group = 0; group < Block::kValues / Block::kGroup; ++group) {
      const float scale = group_scale<Block>(block, group);
      [[maybe_unused]] const float offset = group_offset<Block>(block, group);
      for (int i = group * Block::kGroup; i < (group + 1) * Block::kGroup; ++i) {
        const int level = Block::level(Block::code(block, i));
        if constexpr (Block::kScales == ScaleKind::kF32) {
          out[first + i] = scale * static_cast<float>(level - Block::zero_level(block));  // which rounds only once
        } else {
          const float scaled = scale * static_cast<float>(level);
          out[first + i] = Block::kHasOffset ? scaled + offset : scaled;
        }
      }
    }
  }
}

template <class Format, class Word = typename Format::Word>
void decode_as(Format /*format*/, const uint8_t* words, std::span<float> out) {
  for (size_t i = 0; i < out.size(); ++i) out[i] = Format::widen(load_unaligned<Word>(words + i * sizeof(Word)));
}

void decode_as(Nvfp4Planes /*format*/, const uint8_t* codes, std::span<float> out) {
  for (int64_t i = 0; i < std::ssize(out); ++i) out[i] = e2m1_to_float(Nvfp4Planes::code(codes, i));
}

void decode(DType type, const uint8_t* data, std::span<float> out) {
  visit_format(type, [&](auto format) { decode_as(format, data, out); });
}

int64_t value_bytes(const MatrixView& matrix) { return matrix.rows * row_bytes(matrix.type, matrix.cols); }

// Plans describe a matrix before it has data, so a type that always has a plane counts one even then.
int64_t scale_bytes(const MatrixView& matrix) {
  const ScalePlane& plane = matrix.scales;
  if (plane.data == nullptr && dtype_info(matrix.type).encoding != Encoding::kPlanes) return 0;
  return ceil_div<int64_t>(matrix.rows, plane.block_rows) * ceil_div<int64_t>(matrix.cols, plane.block_cols) *
         block_bytes(plane.type);
}

bool has_nan_code(DType type, std::span<const uint8_t> bytes) {
  const auto has = [&](int code) { return std::memchr(bytes.data(), code, bytes.size()) != nullptr; };
  return type == DType::kFp8 && !bytes.empty() && (has(0x7F) || has(0xFF));
}

// Whether a word has every bit of `exponent` set. Runs of one length let the compiler vectorise this.
template <class Word>
bool has_top_exponent(std::span<const uint8_t> bytes, Word exponent) {
  constexpr size_t kRunBytes = 1024;
  const auto is_top = [&](size_t at) -> Word { return (load_unaligned<Word>(&bytes[at]) & exponent) == exponent; };
  Word found = 0;
  size_t first = 0;
  for (; first + kRunBytes <= bytes.size(); first += kRunBytes) {
    for (size_t word = 0; word < kRunBytes / sizeof(Word); ++word) found |= is_top(first + word * sizeof(Word));
  }
  for (; first < bytes.size(); first += sizeof(Word)) found |= is_top(first);
  return found != 0;
}

// A block's floating-point factors enter all its groups, so the first stands for them.
template <class Block>
bool has_finite_blocks(std::span<const uint8_t> bytes) {
  for (size_t at = 0; at < bytes.size(); at += Block::kBytes) {
    const float largest = group_scale<Block>(&bytes[at], 0) * static_cast<float>(1 << Block::kBits);
    if (!std::isfinite(largest + group_offset<Block>(&bytes[at], 0))) return false;
  }
  return true;
}

bool is_finite(DType type, std::span<const uint8_t> bytes) {
  return visit_format(type, [&]<class Format>(Format) {
    if constexpr (Format::kBytes == 1 || BytesFormat<Format>) {
      return true;  // none of these has an infinity
    } else if constexpr (BlockFormat<Format>) {
      return Format::kScales == ScaleKind::kE4m3 || has_finite_blocks<Format>(bytes);
    } else {
      return !has_top_exponent(bytes, Format::kInfinity);
    }
  });
}

}  // namespace

bool have_same_layout(const MatrixView& a, const MatrixView& b) {
  const auto layout = [](const MatrixView& view) {
    const ScalePlane plane = view.scales.data != nullptr ? view.scales : ScalePlane();
    return std::tuple(view.type, view.rows, view.cols, plane.data != nullptr, plane.type, plane.block_rows,
                      plane.block_cols, view.column_order != nullptr);
  };
  return layout(a) == layout(b);
}

int64_t stored_bytes(const MatrixView& matrix) {
  if (matrix.stored_row_bytes > 0) return int64_t{matrix.rows} * matrix.stored_row_bytes;
  return value_bytes(matrix) + scale_bytes(matrix);
}

void copy_rows(const MatrixView& matrix, int first, int count, uint8_t* out) {
  if (matrix.repacker != nullptr) return matrix.repacker->read_rows(matrix.first_row + first, count, out);
  const int64_t stride = row_bytes(matrix.type, matrix.cols);
  std::copy_n(matrix.data + first * stride, count * stride, out);
}

MatrixView with_data(const MatrixView& matrix, std::vector<uint8_t>& buffer) {
  if (matrix.repacker == nullptr) return matrix;
  buffer.resize(value_bytes(matrix));
  copy_rows(matrix, 0, matrix.rows, buffer.data());
  MatrixView copy = matrix;
  copy.data = buffer.data();
  copy.file_backed = false;
  copy.repacker = nullptr;
  return copy;
}

MatrixView slice_rows(const MatrixView& matrix, int first, int count) {
  MatrixView slice = matrix;
  slice.rows = count;
  if (matrix.repacker != nullptr) {
    slice.first_row += first;
  } else {
    slice.data += first * row_bytes(matrix.type, matrix.cols);
  }
  if (matrix.scales.data != nullptr) {
    const ScalePlane& scales = matrix.scales;
    if (first % scales.block_rows != 0) fail("row {} lies inside a block of {} rows' scales", first, scales.block_rows);
    slice.scales.data += first / scales.block_rows * row_bytes(scales.type, ceil_div(matrix.cols, scales.block_cols));
  }
  return slice;
}

std::array<std::span<const uint8_t>, 2> stored_spans(const MatrixView& matrix) {
  return {std::span(matrix.data, value_bytes(matrix)), std::span(matrix.scales.data, scale_bytes(matrix))};
}

bool has_fp8_nan(const MatrixView& matrix) {
  const auto [values, scales] = stored_spans(matrix);
  return has_nan_code(matrix.type, values) || has_nan_code(matrix.scales.type, scales);
}

bool is_finite(const MatrixView& matrix) {
  const auto [values, scales] = stored_spans(matrix);
  return std::isfinite(matrix.tensor_scale) && is_finite(matrix.type, values) && is_finite(matrix.scales.type, scales);
}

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
  if (matrix.repacker != nullptr) {
    std::vector<uint8_t> buffer;
    return dequantize_row(with_data(slice_rows(matrix, row, 1), buffer), 0, out);
  }
  decode(matrix.type, matrix.data + row * row_bytes(matrix.type, matrix.cols), out);
  if (matrix.column_order != nullptr) {
    const std::vector<float> stored(out.begin(), out.end());
    for (int i = 0; i < matrix.cols; ++i) out[matrix.column_order[i]] = stored[i];
  }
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
  if (matrix.repacker != nullptr) return matrix.repacker->release_pages(matrix.first_row + matrix.rows);
  for (const std::span<const uint8_t> bytes : stored_spans(matrix)) release_bytes(bytes);
}

void release_bytes(std::span<const uint8_t> bytes) {
  const auto page = static_cast<int64_t>(sysconf(_SC_PAGESIZE));
  // Only pages that lie wholly inside: a neighbour may be in use.
  const int64_t lead = (page - static_cast<int64_t>(reinterpret_cast<uintptr_t>(bytes.data()) % page)) % page;
  const int64_t length = (std::ssize(bytes) - lead) / page * page;
  if (bytes.data() != nullptr && length > 0) madvise(const_cast<uint8_t*>(bytes.data()) + lead, length, MADV_DONTNEED);
}

}  // namespace lockstep
