#pragma once

#include <span>

#include "backend/cuda/gemm/gemm.h"
#include "backend/cuda/lora/plan.h"
#include "backend/cuda/runtime/step_runner.h"

namespace lockstep::cuda {

class DeviceAdapters final : public Adapters {
 public:
  DeviceAdapters(Gpu& gpu, const AdapterShape& shape);
  static int64_t bytes_for(const AdapterShape& shape);
  void refill(Gpu& gpu, int slot, std::span<const LowRankUpdate> updates) const;

  const LoraLayout layout;
  const Buffer& memory() const { return memory_; }

 private:
  GraphDependency dependency_;
  Buffer memory_;
};

// Whether the step needs multiply_with_adapters for this matrix. It fails, now or at a replay, if the two do not fit.
bool takes_adapters(StepRunner& runner, const Rows& in, const DeviceMatrix& matrix);
// As Gemms::multiply_matrix, with each row's updates.
void multiply_with_adapters(Gpu& gpu, const StepRunner& runner, Gemms& gemms, const GemmInput& in,
                            const DeviceMatrix& matrix, const Gemms::Target& target);

}  // namespace lockstep::cuda
