#pragma once

#include "backend/cuda/runtime/gpu.h"
#include "backend/device_tensors.h"

namespace lockstep::cuda {

// Tensors that another library in the process holds on a GPU.
class ForeignTensors : public DeviceTensors {
 public:
  // The GPU is not used before the first call.
  explicit ForeignTensors(Gpu& gpu) : card_(gpu) {}

  int gpu() const override { return card_.device(); }
  void await_default_stream(int gpu) override;
  void download(const uint8_t* from, std::span<uint8_t> to) override;
  std::vector<ValueScan> scan(std::span<const MatrixView> matrices) override;
  void finish_refills() override;

 private:
  Gpu& card_;
};

}  // namespace lockstep::cuda
