#pragma once

#include <vector>

#include "model/weights/weights.h"

namespace lockstep {

// Answers with a loaded model's own tensors, its matrices as kKept. An update overrides that for those that it brings.
class Overlay : public WeightSource {
 public:
  explicit Overlay(const ModelWeights& held) : held_(held) {}

  MatrixView matrix(const TensorSpec& spec, int expert) override {
    MatrixView view = held_.matrix(spec.key(), expert);
    view.data = nullptr;  // The addresses of the scales and the column order stay, only to show that there are some.
    view.repacker = nullptr;
    view.file_backed = false;
    view.residence = Residence::kKept;
    return view;
  }
  std::vector<float> vector(const TensorSpec& spec) override { return held_.vector(spec.key()); }
  DType vector_type(const TensorSpec& spec) override { return held_.vector_type(spec.key()); }

 private:
  const ModelWeights& held_;
};

}  // namespace lockstep
