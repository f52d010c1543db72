#pragma once

#include <span>
#include <vector>

#include "model/model.h"
#include "model/weights/weights.h"

namespace lockstep {

// The stored matrix that one of either layout is made from.
const MatrixView& source_matrix(const Model& model, const TensorSpec& spec, int expert = 0);

// Reads one of a model's tensors in either layout, whichever its file has. The spec is of the target layout.
class Relayout {
 public:
  Relayout(const Model& model, const TensorSpec& spec, Layout target, int expert = 0);

  bool moves_values() const { return !row_order_.empty() || !column_order_.empty() || !derived_.empty(); }
  // Of a matrix. Any thread may call it.
  void read_row(int row, std::span<float> out) const;
  // Of a vector, as a file of the target layout stores it.
  std::vector<float> read_vector() const;

 private:
  const ModelWeights& weights_;
  const TensorSpec& spec_;
  Layout target_;
  int expert_;
  std::vector<int> row_order_;  // the source of each target row; empty when they stay
  std::vector<int> column_order_;
  std::vector<float> derived_;  // the whole of a matrix that the other layout lacks
};

}  // namespace lockstep
