#pragma once

#include <span>
#include <vector>

#include "backend/cpu/runtime/memory.h"
#include "backend/cpu/runtime/thread_pool.h"
#include "backend/cpu/simd/kernels.h"
#include "formats/matrix_view.h"

namespace lockstep::cpu {

// A matrix in panels, with every code and scale of its source and nothing rounded.
class PackedMatrix {
 public:
  // `bias` is empty, or has one value per row. The source's pages are released as they are read.
  PackedMatrix(const MatrixView& source, std::span<const float> bias, Arena& arena, ThreadPool& pool);

  static int64_t bytes_for(const MatrixView& source);
  // Packs other values of the same shape and type into the same memory.
  void fill(const MatrixView& source, std::span<const float> bias, ThreadPool& pool);
  int64_t discard() const { return memory_.discard(); }

  const PanelFormat& format() const { return format_; }
  bool is_quantized() const { return is_block_type(format_.type); }
  int64_t rows() const { return rows_; }
  int64_t cols() const { return format_.cols; }
  // Empty unless the panels hold the columns in this other order.
  const std::vector<int32_t>& column_order() const { return column_order_; }
  int64_t panels() const { return ceil_div(rows_, kPanelRows); }
  int64_t bytes() const { return memory_.bytes(); }
  const uint8_t* panel(int64_t index) const { return memory_.data() + index * panel_bytes_; }
  // These follow the panel's sums, so that one sequential read brings both.
  const float* row_scales(int64_t index) const {
    return reinterpret_cast<const float*>(panel(index + 1)) - 2 * kPanelRows;
  }
  const float* bias(int64_t index) const { return row_scales(index) + kPanelRows; }

  void unpack_row(int64_t row, float* out) const;

 private:
  void pack_panel(const MatrixView& source, std::span<const float> bias, int64_t index);

  PanelFormat format_;
  int64_t rows_;
  int64_t panel_bytes_;
  Mapping memory_;
  std::vector<int32_t> column_order_;
};

}  // namespace lockstep::cpu
