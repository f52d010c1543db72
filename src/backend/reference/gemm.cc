#include <algorithm>

#include "backend/reference/layers.h"
#include "base/parallel.h"

namespace lockstep::reference {

Table multiply(const Table& in, std::span<const MatrixView> parts, int threads) {
  int outputs = 0;
  for (const MatrixView& part : parts) {
    if (part.cols != in.width()) fail("rows of {} values cannot meet a matrix of {} columns", in.width(), part.cols);
    outputs += part.rows;
  }
  Table out(in.rows(), outputs);
  int first_output = 0;
  for (const MatrixView& part : parts) {
    constexpr int kBand = 16;
    const auto multiply_band = [&](int64_t band) {
      const int first = static_cast<int>(band) * kBand;
      Table weights(std::min(kBand, part.rows - first), part.cols);
      for (int i = 0; i < weights.rows(); ++i) dequantize_row(part, first + i, weights.row(i));
      for (int token = 0; token < in.rows(); ++token) {
        const Floats results = out.row(token).subspan(first_output + first, weights.rows());
        for (int i = 0; i < weights.rows(); ++i) results[i] = dot(weights.row(i), in.row(token));
      }
    };
    parallel_for(ceil_div(part.rows, kBand), multiply_band,
                 threads_for(int64_t{in.rows()} * part.rows * part.cols, threads));
    first_output += part.rows;
  }
  return out;
}

Table multiply_groups(const Table& in, const GroupShape& shape, ConstFloats values) {
  const int needed = shape.first_input + (shape.groups - 1) * shape.input_stride + shape.inputs;
  if (needed > in.width()) fail("a grouped GEMM reads {} values of rows of {}", needed, in.width());
  Table out(in.rows(), shape.groups * shape.outputs);
  for (int token = 0; token < in.rows(); ++token) {
    for (int i = 0; i < out.width(); ++i) {
      const int first = shape.first_input + i / shape.outputs * shape.input_stride;
      out.row(token)[i] = dot(run(values, i, shape.inputs), in.row(token).subspan(first, shape.inputs));
    }
  }
  return out;
}

}  // namespace lockstep::reference
