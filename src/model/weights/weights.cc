#include "model/weights/weights.h"

#include <span>
#include <utility>

#include "base/error.h"
#include "base/integers.h"

namespace lockstep {

std::string TensorSpec::in_folder(std::string_view within, int expert) const {
  if (within.starts_with('/')) return std::string(within.substr(1));
  return prefix + fmt::format(fmt::runtime(within), expert);
}

std::string in_gguf(std::string_view name, int layer) {
  return layer == kNoLayer ? std::string(name) : fmt::format("blk.{}.{}", layer, name);
}

ModelWeights::ModelWeights(std::vector<TensorSpec> specs, WeightSource& source) : specs_(std::move(specs)) {
  for (const TensorSpec& spec : specs_) {
    if (!spec.is_matrix()) {
      vectors_.emplace(spec.key(), source.vector(spec));
      vector_types_.emplace(spec.key(), source.vector_type(spec));
      continue;
    }
    std::vector<MatrixView>& views = matrices_[spec.key()];
    for (int expert = 0; expert < spec.copies(); ++expert) {
      views.push_back(source.matrix(spec, expert));
      if (views.back().type != views.front().type) {
        fail("expert {} of layer {} is stored in another type than expert 0", expert, spec.layer);
      }
    }
  }
}

std::vector<float> ModelWeights::floats(const std::vector<TensorKey>& keys) const {
  std::vector<float> values;
  for (const TensorKey& key : keys) {
    if (!has_matrix(key)) {
      values.insert(values.end(), vector(key).begin(), vector(key).end());
      continue;
    }
    const MatrixView& view = matrix(key);
    for (int row = 0; row < view.rows; ++row) {
      values.resize(values.size() + view.cols);
      dequantize_row(view, row, std::span(values).last(view.cols));
    }
    release_pages(view);
  }
  return values;
}

MatrixView slice_rows(const MatrixView& matrix, int first, int count) {
  MatrixView slice = matrix;
  slice.rows = count;
  slice.data += first * row_bytes(matrix.type, matrix.cols);
  if (matrix.scales.data != nullptr) {
    const ScalePlane& scales = matrix.scales;
    if (first % scales.block_rows != 0) fail("row {} lies inside a block of {} rows' scales", first, scales.block_rows);
    slice.scales.data += first / scales.block_rows * row_bytes(scales.type, ceil_div(matrix.cols, scales.block_cols));
  }
  return slice;
}

}  // namespace lockstep
