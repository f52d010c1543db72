#pragma once

#include <cstdint>

#include "formats/matrix_view.h"
#include "formats/repacker.h"

namespace lockstep {

// MXFP4 in safetensors: two E2M1 codes in a byte, the even one low, and a tensor with an E8M0 scale for each 32.
class Mxfp4Repacker final : public Repacker {
 public:
  // The matrix is every `row_step`th row of the two tensors, from `first_row` on.
  struct Tensors {
    const uint8_t* codes = nullptr;
    const uint8_t* scales = nullptr;
    int64_t first_row = 0;
    int row_step = 1;
    bool file_backed = false;
  };

  Mxfp4Repacker(const Tensors& tensors, int rows, int cols) : tensors_(tensors), rows_(rows), cols_(cols) {}

  MatrixView view() const;
  void read_rows(int first, int count, uint8_t* out) const override;
  void release_pages(int end) const override;

 private:
  int64_t first_block(int row) const;

  Tensors tensors_;
  int rows_;
  int cols_;
};

}  // namespace lockstep
