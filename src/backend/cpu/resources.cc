#include "backend/cpu/resources.h"

#include <cmath>

#include "base/error.h"

namespace lockstep::cpu {

const float* CpuVector::values(const Vector* vector, int64_t count, const char* role) {
  if (vector == nullptr) fail("{} is missing", role);
  const std::vector<float>& held = static_cast<const CpuVector*>(vector)->values_;
  if (std::ssize(held) != count) fail("{} has {} values where {} are needed", role, held.size(), count);
  return held.data();
}

const float* CpuVector::by_tap(const Vector* vector, int64_t count) {
  const float* by_channel = values(vector, count * kConvTaps, "the convolution");
  std::vector<float>& turned = static_cast<const CpuVector*>(vector)->by_tap_;
  if (turned.empty()) {
    turned.resize(count * kConvTaps);
    for (int64_t i = 0; i < count * kConvTaps; ++i) turned[i % kConvTaps * count + i / kConvTaps] = by_channel[i];
  }
  return turned.data();
}

RowNorm::RowNorm(const Kernels& kernels, const Norm& norm, int64_t width)
    : kernels_(kernels),
      weights_(CpuVector::values(norm.weight, width, "a norm's weight")),
      epsilon_(norm.epsilon),
      width_(width) {}

void RowNorm::apply(const float* in, float* out) const {
  const float mean_square = kernels_.dot(in, in, width_) / static_cast<float>(width_);
  kernels_.scale(in, 1 / std::sqrt(mean_square + epsilon_), weights_, out, width_);
}

}  // namespace lockstep::cpu
