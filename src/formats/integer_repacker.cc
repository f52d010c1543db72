#include "formats/integer_repacker.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>

#include "base/error.h"
#include "base/integers.h"
#include "formats/traits.h"

namespace lockstep {
namespace {

// So many rows take whole cache lines of a transposed tensor, and their codes stay in L2.
constexpr int kBandRows = 64;
constexpr int kBlockValues = 32;
// The nibble of an AWQ word that holds each of its rows.
constexpr std::array kAwqNibbles = {0, 4, 1, 5, 2, 6, 3, 7};

uint32_t word_at(const Tensor& tensor, int64_t index) { return load_unaligned<uint32_t>(tensor.data + 4 * index); }

bool is_transposed(IntegerLayout layout) { return layout >= IntegerLayout::kGptq; }

// Afterwards nibble i of word j is what nibble j of word i was.
void transpose_nibbles(std::array<uint32_t, 8>& words) {
#pragma GCC unroll 3
  for (int distance = 1; distance < 8; distance *= 2) {
    const uint32_t mask = UINT32_MAX / ((1U << 4 * distance) + 1);
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) {
      if ((i & distance) != 0) continue;
      const uint32_t differing = (words[i] >> 4 * distance ^ words[i + distance]) & mask;
      words[i] ^= differing << 4 * distance;
      words[i + distance] ^= differing;
    }
  }
}

void read_awq_codes(const Tensor& codes, int first, int count, int64_t row_words, std::span<uint32_t> words) {
  const int64_t stride = codes.elements() / (8 * row_words);
  for (int64_t word = 0; word < row_words; ++word) {
    for (int eight = first / 8; eight < ceil_div(first + count, 8); ++eight) {
      std::array<uint32_t, 8> square;
      for (int i = 0; i < 8; ++i) square[i] = word_at(codes, (8 * word + i) * stride + eight);
      transpose_nibbles(square);
      for (int row = std::max(8 * eight, first); row < std::min(8 * eight + 8, first + count); ++row) {
        words[(row - first) * row_words + word] = square[kAwqNibbles[row % 8]];
      }
    }
  }
}

template <int kBits>
void gather_codes(const uint32_t* words, std::span<const int32_t> order, uint32_t* out) {
  constexpr uint32_t kPerWord = 32 / kBits;
  for (size_t word = 0; word < order.size() / kPerWord; ++word) {
    uint32_t gathered = 0;
    for (uint32_t i = 0; i < kPerWord; ++i) {
      const auto column = static_cast<uint32_t>(order[word * kPerWord + i]);
      gathered |= (words[column / kPerWord] >> column % kPerWord * kBits & ((1U << kBits) - 1)) << i * kBits;
    }
    out[word] = gathered;
  }
}

DType type_of(const IntegerTensors& tensors) {
  const bool has_zero_points = tensors.zero_points != nullptr && !tensors.is_symmetric;
  if (tensors.bits == 4) return has_zero_points ? DType::kInt4Asym : DType::kInt4;
  return has_zero_points ? DType::kInt8Asym : DType::kInt8;
}

}  // namespace

IntegerRepacker::IntegerRepacker(const IntegerTensors& tensors)
    : tensors_(tensors), type_(type_of(tensors)), has_one_scale_(tensors.scales->elements() == 1) {
  if (tensors.has_act_order && tensors.group_indices != nullptr && groups() > 1) column_order_.resize(tensors.cols);
}

std::vector<const Tensor*> IntegerRepacker::all_tensors() const {
  std::vector<const Tensor*> all = {tensors_.codes, tensors_.scales, tensors_.zero_points, tensors_.group_indices};
  std::erase(all, nullptr);
  return all;
}

int IntegerRepacker::groups() const { return ceil_div(tensors_.cols, tensors_.group); }
int IntegerRepacker::row_words() const { return tensors_.cols / kBlockValues * tensors_.bits; }

MatrixView IntegerRepacker::view() const {
  int64_t bytes = 0;
  for (const Tensor* tensor : all_tensors()) bytes += tensor->bytes();
  return {.type = type_,
          .rows = tensors_.rows,
          .cols = tensors_.cols,
          .file_backed = tensors_.codes->file_backed,
          .repacker = this,
          .stored_row_bytes = static_cast<int>(ceil_div<int64_t>(bytes, tensors_.rows)),
          .column_order = column_order_.empty() ? nullptr : column_order_.data()};
}

float IntegerRepacker::scale(int row, int group) const {
  const Tensor& scales = *tensors_.scales;
  int64_t index =
      is_transposed(tensors_.layout) ? int64_t{group} * tensors_.rows + row : int64_t{row} * groups() + group;
  if (has_one_scale_) index = 0;
  if (scales.type == DType::kF32) return bits_to_float(word_at(scales, index));
  const auto word = load_unaligned<uint16_t>(scales.data + 2 * index);
  return scales.type == DType::kF16 ? f16_to_float(word) : bf16_to_float(word);
}

int IntegerRepacker::zero_level(int row, int group) const {
  const Tensor& zeros = *tensors_.zero_points;
  // Early versions of compressed-tensors packed the codes, but not these.
  if (zeros.type == DType::kI8) return signed_byte(zeros.data[has_one_scale_ ? 0 : int64_t{row} * groups() + group]);
  const int per_word = 32 / tensors_.bits;
  const uint32_t mask = (1U << tensors_.bits) - 1;
  uint32_t word = is_transposed(tensors_.layout)
                      ? word_at(zeros, int64_t{group} * ceil_div(tensors_.rows, per_word) + row / per_word)
                      : word_at(zeros, int64_t{row} / per_word * groups() + group);
  if (tensors_.layout == IntegerLayout::kGptqV1) word += UINT32_MAX / mask;
  const int field = tensors_.layout == IntegerLayout::kAwq ? kAwqNibbles[row % 8] : row % per_word;
  return static_cast<int>(word >> field * tensors_.bits & mask) - (1 << (tensors_.bits - 1));
}

void IntegerRepacker::prepare(const std::string& source) {
  if (tensors_.group_indices != nullptr) sort_columns(source);
  if (tensors_.zero_points == nullptr || !tensors_.is_symmetric) return;
  const Tensor& zeros = *tensors_.zero_points;
  // Every word is compared with the first, and that one is decoded.
  bool is_centred = std::memcmp(zeros.data, zeros.data + 4, zeros.bytes() - 4) == 0;
  for (int row = 0; row < std::min(32 / tensors_.bits, tensors_.rows); ++row) is_centred &= zero_level(row, 0) == 0;
  if (!is_centred) {
    fail(
        "{}: the zero points in {} are not those of symmetric weights; check \"sym\" and \"checkpoint_format\" in "
        "quantization_config",
        source, zeros.name);
  }
}

void IntegerRepacker::sort_columns(const std::string& source) {
  const Tensor& indices = *tensors_.group_indices;
  // compressed-tensors leaves -1 where it did not reorder.
  const auto group_of = [&](int column) {
    const auto group = static_cast<int32_t>(word_at(indices, column));
    return group == -1 ? column / tensors_.group : group;
  };
  std::vector<int> filled(groups());
  for (int column = 0; column < tensors_.cols; ++column) {
    const int group = group_of(column);
    const int64_t start = int64_t{group} * tensors_.group;
    if (group < 0 || group >= groups() || filled[group] == std::min<int64_t>(tensors_.group, tensors_.cols - start)) {
      fail("{}: {} does not divide the columns into groups of {}", source, indices.name, tensors_.group);
    }
    if (!column_order_.empty()) {
      column_order_[start + filled[group]] = column;
    } else if (group != column / tensors_.group) {
      fail("{}: {} reorders the columns, but quantization_config does not set \"desc_act\"", source, indices.name);
    }
    ++filled[group];
  }
}

// As compressed-tensors packs them.
void IntegerRepacker::read_codes(int first, int count, std::span<uint32_t> words) const {
  const Tensor& codes = *tensors_.codes;
  const int64_t width = row_words();
  if (tensors_.layout == IntegerLayout::kAwq) return read_awq_codes(codes, first, count, width, words);
  if (is_transposed(tensors_.layout)) {
    for (int64_t word = 0; word < width; ++word) {
      for (int row = 0; row < count; ++row)
        words[row * width + word] = word_at(codes, word * tensors_.rows + first + row);
    }
    return;
  }
  const uint32_t signs = tensors_.layout == IntegerLayout::kSignedBytes ? 0x80808080 : 0;
  for (int64_t word = 0; word < count * width; ++word) words[word] = word_at(codes, first * width + word) ^ signs;
}

void IntegerRepacker::write_row(int row, const uint32_t* words, uint8_t* out) const {
  const bool has_zero_point = type_ == DType::kInt4Asym || type_ == DType::kInt8Asym;
  for (int group = 0, column = 0; column < tensors_.cols; ++group) {
    const float factor = scale(row, group);
    const int zero = has_zero_point ? zero_level(row, group) : 0;
    for (const int end = std::min(column + tensors_.group, tensors_.cols); column < end; column += kBlockValues) {
      store_unaligned(out, factor);
      out += sizeof(factor);
      if (has_zero_point) *out++ = static_cast<uint8_t>(zero);
      for (int i = 0; i < tensors_.bits; i += 4, words += 4, out += 16) std::memcpy(out, words, 16);
    }
  }
}

void IntegerRepacker::read_rows(int first, int count, uint8_t* out) const {
  const int64_t width = row_words();
  std::vector<uint32_t> band(std::min(count, kBandRows) * width);
  std::vector<uint32_t> sorted(column_order_.empty() ? 0 : width);
  for (int done = 0; done < count; done += kBandRows) {
    const int rows = std::min(kBandRows, count - done);
    read_codes(first + done, rows, band);
    for (int row = 0; row < rows; ++row, out += row_bytes(type_, tensors_.cols)) {
      const uint32_t* words = &band[row * width];
      if (!sorted.empty())
        (tensors_.bits == 4 ? gather_codes<4> : gather_codes<8>)(words, column_order_, sorted.data());
      write_row(first + done + row, sorted.empty() ? words : sorted.data(), out);
    }
  }
}

// Any band of a transposed tensor touches most of its pages, so they stay until the last.
void IntegerRepacker::release_pages(int end) const {
  if (end < tensors_.rows) return;
  for (const Tensor* tensor : all_tensors()) release_bytes({tensor->data, static_cast<size_t>(tensor->bytes())});
}

}  // namespace lockstep
