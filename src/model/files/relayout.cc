#include "model/files/relayout.h"

#include <algorithm>
#include <cmath>

namespace lockstep {
namespace {

std::vector<int> towards(Layout target, std::vector<int> gguf_order) {
  if (std::is_sorted(gguf_order.begin(), gguf_order.end())) return {};
  if (target == Layout::kGguf) return gguf_order;
  std::vector<int> inverse(gguf_order.size());
  for (int i = 0; i < std::ssize(gguf_order); ++i) inverse[gguf_order[i]] = i;
  return inverse;
}

}  // namespace

const MatrixView& source_matrix(const Model& model, const TensorSpec& spec, int expert) {
  const ModelWeights& weights = *model.weights;
  return weights.matrix(weights.has_matrix(spec.key()) ? spec.key() : TensorKey{spec.derived_from, spec.layer}, expert);
}

Relayout::Relayout(const Model& model, const TensorSpec& spec, Layout target, int expert)
    : weights_(*model.weights), spec_(spec), target_(target), expert_(expert) {
  if (model.description.layout == target) return;
  if (spec.derive) derived_ = spec.derive(weights_);
  row_order_ = towards(target, spec.gguf_rows);
  column_order_ = towards(target, spec.gguf_cols);
}

void Relayout::read_row(int row, std::span<float> out) const {
  if (!derived_.empty()) {
    std::copy_n(&derived_[row * out.size()], out.size(), out.begin());
    return;
  }
  dequantize_row(weights_.matrix(spec_.key(), expert_), row_order_.empty() ? row : row_order_[row], out);
  if (column_order_.empty()) return;
  const std::vector<float> stored(out.begin(), out.end());
  for (size_t column = 0; column < out.size(); ++column) out[column] = stored[column_order_[column]];
}

std::vector<float> Relayout::read_vector() const {
  const std::vector<float>& stored = weights_.vector(spec_.key());
  std::vector<float> values = stored;
  const size_t cols = spec_.cols;
  for (size_t row = 0; row < row_order_.size(); ++row) {
    std::copy_n(&stored[row_order_[row] * cols], cols, &values[row * cols]);
  }
  if (target_ == Layout::kGguf) return values;
  for (float& value : values) {
    if (spec_.saved_as == SavedAs::kLessOne) value -= 1;
    if (spec_.saved_as == SavedAs::kLogOfNegative) value = static_cast<float>(std::log(-double{value}));
  }
  return values;
}

}  // namespace lockstep
