#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "model/tensors.h"

namespace lockstep {

// Where a model's tensors come from: files of one kind, or a twin's generator.
class WeightSource {
 public:
  virtual ~WeightSource() = default;
  virtual MatrixView matrix(const TensorSpec& spec) = 0;
  // As the operations want it: norms multiply as they stand, and the decay rate is -exp(A_log).
  virtual std::vector<float> vector(const TensorSpec& spec) = 0;
  // Must be called before any matrix is read.
  virtual void prepare() {}
};

struct LayerSources {
  MatrixSource mixer_input;
  MatrixSource mixer_output;
  MatrixSource gate_up;  // this and `down` are empty in an expert layer
  MatrixSource down;
  std::optional<ExpertsSource> experts;
};

// A model's tensors by role.
class ModelWeights {
 public:
  ModelWeights(const ModelDescription& description, WeightSource& source);

  const std::vector<TensorSpec>& specs() const { return specs_; }
  const MatrixView& matrix(const TensorKey& key) const { return matrices_.at(key); }
  const std::vector<float>& vector(const TensorKey& key) const { return vectors_.at(key); }

  // A layer's matrices, stacked as the back ends take them.
  LayerSources layer_sources(const LayerDescription& layer, int index) const;

 private:
  ExpertsSource experts_source(const ExpertShape& shape, int layer) const;

  std::vector<TensorSpec> specs_;
  std::map<TensorKey, MatrixView> matrices_;
  std::map<TensorKey, std::vector<float>> vectors_;
};

// Consecutive rows of a matrix. `first` must start a block of its scales.
MatrixView slice_rows(const MatrixView& matrix, int first, int count);

}  // namespace lockstep
