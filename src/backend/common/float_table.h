#pragma once

#include <span>
#include <utility>
#include <vector>

#include "base/error.h"

namespace lockstep {

// Row-major FP32 values on the host. It only holds and rearranges them, and does no arithmetic.
struct FloatTable {
  FloatTable() = default;
  FloatTable(int rows, int width, float fill = 0) : width(width), values(static_cast<size_t>(rows) * width, fill) {}
  FloatTable(std::vector<float> values, int width) : width(width), values(std::move(values)) {}

  int rows() const { return static_cast<int>(values.size() / width); }
  std::span<float> row(size_t index) { return {values.data() + index * width, size_t(width)}; }
  std::span<const float> row(size_t index) const { return {values.data() + index * width, size_t(width)}; }
  void append(std::span<const float> row) { values.insert(values.end(), row.begin(), row.end()); }

  FloatTable gather(std::span<const int> indices) const {
    FloatTable out = with_room(indices.size(), width);
    for (const int index : indices) {
      if (index < 0 || index >= rows()) fail("there is no row {} among {}", index, rows());
      out.append(row(index));
    }
    return out;
  }

  FloatTable columns(int first, int count) const {
    FloatTable out = with_room(rows(), count);
    for (int i = 0; i < rows(); ++i) out.append(row(i).subspan(first, count));
    return out;
  }

  // Each row is followed by the same row of `right`.
  FloatTable beside(const FloatTable& right) const {
    FloatTable out = with_room(rows(), width + right.width);
    for (int i = 0; i < rows(); ++i) {
      out.append(row(i));
      out.append(right.row(i));
    }
    return out;
  }

  // It is empty until rows are appended.
  static FloatTable with_room(size_t rows, int width) {
    FloatTable table(0, width);
    table.values.reserve(rows * width);
    return table;
  }

  int width = 1;
  std::vector<float> values;
};

}  // namespace lockstep
