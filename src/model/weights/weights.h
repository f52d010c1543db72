#pragma once

#include <map>
#include <vector>

#include "formats/matrix_view.h"
#include "model/weights/tensor_spec.h"

namespace lockstep {

// Where a model's tensors come from: files of one kind, or a twin's generator.
class WeightSource {
 public:
  virtual ~WeightSource() = default;
  virtual MatrixView matrix(const TensorSpec& spec, int expert) = 0;
  // As the operations want it, with the file's encoding undone.
  virtual std::vector<float> vector(const TensorSpec& spec) = 0;
  // What an update from tensors rounds the vector to.
  virtual DType vector_type(const TensorSpec& /*spec*/) { return DType::kBF16; }
  // Must be called before any matrix is read.
  virtual void prepare() {}
};

// A model's tensors on the host. It reads the vectors, and only finds the matrices.
class ModelWeights {
 public:
  ModelWeights(std::vector<TensorSpec> specs, WeightSource& source);

  const std::vector<TensorSpec>& specs() const { return specs_; }
  bool has_matrix(const TensorKey& key) const { return matrices_.contains(key); }
  const MatrixView& matrix(const TensorKey& key, int expert = 0) const { return matrices_.at(key).at(expert); }
  const std::vector<float>& vector(const TensorKey& key) const { return vectors_.at(key); }
  DType vector_type(const TensorKey& key) const { return vector_types_.at(key); }
  // The tensors' values one after another, matrices dequantised.
  std::vector<float> floats(const std::vector<TensorKey>& keys) const;

 private:
  std::vector<TensorSpec> specs_;
  std::map<TensorKey, std::vector<MatrixView>> matrices_;
  std::map<TensorKey, std::vector<float>> vectors_;
  std::map<TensorKey, DType> vector_types_;
};

}  // namespace lockstep
