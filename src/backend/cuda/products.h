#pragma once

#include "backend/cuda/matrix.h"
#include "backend/cuda/step_runner.h"

namespace lockstep::cuda {

// Launches the operations that multiply by a matrix, and the normalisation that they share.
class Products {
 public:
  Products(Gpu& gpu, StepRunner& runner) : gpu_(gpu), runner_(runner) {}

  void project(const DeviceRows& in, const DeviceMatrix& matrix, DeviceRows& out);
  void project_gated(const DeviceRows& in, const DeviceMatrix& matrix, DeviceRows& out);
  void project_add_normalize(const DeviceRows& in, const DeviceMatrix& matrix, DeviceRows& stream, const Norm& norm,
                             DeviceRows& normalized);
  void normalize(const DeviceRows& stream, const Norm& norm, DeviceRows& normalized);

 private:
  struct Target {
    Finish finish;
    uint8_t* rows;
    int stride;
  };

  ProductArgs prepare(const DeviceRows& in, const PackedPanel& panel, const Target& target) const;
  void launch(ProductArgs args);
  Partials launch_partials(ProductArgs args);
  void multiply(const DeviceRows& in, const PackedPanel& panel, const Target& target, Overlap overlap);
  void multiply_panels(const DeviceRows& in, const DeviceMatrix& matrix, const Target& target);
  NormalizeArgs prepare_normalize(const DeviceRows& stream, const Norm& norm, DeviceRows& normalized);
  void launch_normalize(const NormalizeArgs& args, int tokens);

  Gpu& gpu_;
  StepRunner& runner_;
};

}  // namespace lockstep::cuda
