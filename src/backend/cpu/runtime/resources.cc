#include "backend/cpu/runtime/resources.h"

#include <algorithm>
#include <cmath>

#include "backend/common/validation.h"
#include "base/error.h"

namespace lockstep::cpu {

FloatRows input(const Rows& rows, RowsKind kind) {
  require_kind(rows, kind);
  return static_cast<const CpuRows&>(rows).floats();
}

FloatRows input(const Rows& rows, RowsKind kind, int64_t count, int64_t width) {
  if (rows.count != count || rows.width != width) {
    fail("an operation needs {} rows of {} values, not {} of {}", count, width, rows.count, rows.width);
  }
  return input(rows, kind);
}

FloatRows output(Rows& rows, RowsKind kind, int64_t count, int64_t width) {
  require_room(rows, kind, count, width);
  rows.count = static_cast<int>(count);
  return input(rows, kind);
}

void CpuVector::refill(std::span<const float> values) {
  validate_refill(std::ssize(values_), values);
  std::ranges::copy(values, values_.begin());
  by_tap_.clear();
}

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

float inverse_rms(const Kernels& kernels, const float* values, int64_t count, float epsilon) {
  const float squares = kernels.dot(values, values, count);
  return std::isinf(squares) ? NAN : 1 / std::sqrt(squares / static_cast<float>(count) + epsilon);
}

RowNorm::RowNorm(const Kernels& kernels, const Norm& norm, int64_t width)
    : kernels_(kernels),
      weights_(CpuVector::values(norm.weight, width, "a norm's weight")),
      epsilon_(norm.epsilon),
      width_(width) {}

void RowNorm::apply(const float* in, float* out) const {
  kernels_.scale(in, inverse_rms(kernels_, in, width_, epsilon_), weights_, out, width_);
}

void RowNorm::add(const float* in, float* sum) const {
  const float factor = inverse_rms(kernels_, in, width_, epsilon_);
  for (int64_t i = 0; i < width_; ++i) sum[i] += in[i] * factor * weights_[i];
}

}  // namespace lockstep::cpu
