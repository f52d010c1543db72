#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "formats/repacker.h"
#include "formats/tensor.h"

namespace lockstep {

// How a tensor of integers lies. Words have 32 bits, and hold n integers, the first in the lowest bits.
enum class IntegerLayout : uint8_t {
  //                   codes                      zero points                scales
  kSignedBytes,        // [rows, cols]            [rows, groups]             [rows, groups]
  kCompressedTensors,  // words [rows, cols / n]  words [rows / n, groups]   [rows, groups]
  kGptq,               // words [cols / n, rows]  words [groups, rows / n]   [groups, rows]
  kGptqV1,             // the same, but 1 was subtracted from each zero point, with borrows along the word
  kAwq,                // words [cols, rows / n]  as in GPTQ; both hold their rows in the order 0 2 4 6 1 3 5 7
};

// A matrix of value = scale * (code - zero point), with one scale and zero point for each `group` columns of a row.
// The tensors have the shapes that the layouts call for, and outlive the repacker.
struct IntegerTensors {
  int rows = 0;
  int cols = 0;   // a multiple of 32
  int bits = 0;   // 4 or 8
  int group = 0;  // a multiple of 32
  IntegerLayout layout = IntegerLayout::kCompressedTensors;
  const Tensor* codes = nullptr;
  const Tensor* scales = nullptr;         // may be one number for the whole matrix
  const Tensor* zero_points = nullptr;    // without them, the middle of the codes' range
  const Tensor* group_indices = nullptr;  // g_idx: the group of each column
  // What the model's settings say of the last two, which prepare() checks.
  bool is_symmetric = false;
  bool has_act_order = false;
};

// Gives such a matrix as the blocks of blocks_integer.h. Under act-order, their columns are sorted by group.
class IntegerRepacker final : public Repacker {
 public:
  // Reads no data.
  explicit IntegerRepacker(const IntegerTensors& tensors);

  MatrixView view() const;
  // Must be called before rows or the view's column order are read. `source` starts the messages of errors.
  void prepare(const std::string& source);
  void read_rows(int first, int count, uint8_t* out) const override;
  void release_pages(int end) const override;

 private:
  std::vector<const Tensor*> all_tensors() const;
  int groups() const;
  int row_words() const;
  float scale(int row, int group) const;
  int zero_level(int row, int group) const;
  void sort_columns(const std::string& source);
  void read_codes(int first, int count, std::span<uint32_t> words) const;
  void write_row(int row, const uint32_t* words, uint8_t* out) const;

  IntegerTensors tensors_;
  DType type_;
  bool has_one_scale_;
  std::vector<int32_t> column_order_;
};

}  // namespace lockstep
