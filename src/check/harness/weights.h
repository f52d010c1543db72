#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "check/harness/table.h"
#include "formats/matrix_view.h"

namespace lockstep::check {

enum class ScaleLayout : uint8_t { kTensor, kRow, kBlock };

// A way to store a matrix: a type and, for FP8, the layout of its scales.
struct WeightFormat {
  std::string name;
  DType type = DType::kF32;
  ScaleLayout layout = ScaleLayout::kTensor;
  bool has_act_order = false;

  bool fits(int cols) const { return cols % block_values(type) == 0; }
};

const std::vector<WeightFormat>& weight_formats();
// Ignores case. An unknown name is a UsageError that lists the known ones.
const WeightFormat& weight_format(std::string_view name);

// A random matrix that takes inputs of unit size to outputs of unit size. Moving it keeps `view` valid.
struct Weights {
  Weights(const WeightFormat& format, int rows, int cols, Random& random);
  Weights(Weights&&) = default;

  std::vector<uint8_t> data;
  std::vector<uint8_t> scales;
  std::vector<int32_t> column_order;
  MatrixView view;
};

Table dequantize(const MatrixView& matrix);

}  // namespace lockstep::check
