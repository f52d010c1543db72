#pragma once

#include <span>
#include <vector>

#include "backend/backend.h"
#include "backend/cpu/runtime/memory.h"
#include "backend/cpu/runtime/thread_pool.h"
#include "backend/cpu/simd/kernels.h"

namespace lockstep::cpu {

// What every operation computes with.
struct Processor {
  const Kernels& kernels;
  ThreadPool& pool;
};

// Row-major floats that belong to someone else.
struct FloatRows {
  float* data = nullptr;
  int64_t count = 0;
  int64_t width = 0;
  int64_t stride = 0;

  // An extra cache line keeps rows whose width is a power of two out of each other's cache sets.
  static int64_t stride_for(int64_t width) { return round_up<int64_t>(width, 16) + 16; }
  static int64_t bytes_for(int64_t count, int64_t width) { return count * stride_for(width) * int64_t{sizeof(float)}; }
  static FloatRows in(Scratch& scratch, int64_t count, int64_t width) {
    return {scratch.get<float>(count * stride_for(width)), count, width, stride_for(width)};
  }

  float* row(int64_t index) const { return data + index * stride; }
  FloatRows slice(int64_t first, int64_t rows) const { return {row(first), rows, width, stride}; }
};

// How many rows of light, elementwise work are worth handing to another thread.
inline int64_t row_grain(int64_t width) { return 1 + 8192 / width; }

// Rows of every kind are FP32, and normalised ones are already scaled.
class CpuRows final : public Rows {
 public:
  CpuRows(RowsKind kind, int capacity, int width)
      : Rows(kind, capacity, width), memory_(FloatRows::bytes_for(capacity, width), PageSize::kSmall) {}

  FloatRows floats() const { return {memory_.data<float>(), count, width, FloatRows::stride_for(width)}; }

 private:
  Mapping memory_;
};

// An operation's arguments. Each function fails unless the rows have that kind and size; `output` sets their count.
FloatRows input(const Rows& rows, RowsKind kind);
FloatRows input(const Rows& rows, RowsKind kind, int64_t count, int64_t width);
FloatRows output(Rows& rows, RowsKind kind, int64_t count, int64_t width);

class CpuVector final : public Vector {
 public:
  explicit CpuVector(std::span<const float> values) : values_(values.begin(), values.end()) {}

  void refill(std::span<const float> values);

  // Fails unless `vector` exists and has `count` values.
  static const float* values(const Vector* vector, int64_t count, const char* role);
  // The same values, from [count][kConvTaps] to [kConvTaps][count]; made on first use.
  static const float* by_tap(const Vector* vector, int64_t count);

 private:
  std::vector<float> values_;
  mutable std::vector<float> by_tap_;
};

// 1 / sqrt(mean(values^2) + epsilon), or NaN if the squares overflow: zero would pass off a broken row as an empty one.
float inverse_rms(const Kernels& kernels, const float* values, int64_t count, float epsilon);

// An RMSNorm whose size has been checked.
class RowNorm {
 public:
  RowNorm(const Kernels& kernels, const Norm& norm, int64_t width);
  void apply(const float* in, float* out) const;
  void add(const float* in, float* sum) const;

 private:
  const Kernels& kernels_;
  const float* weights_;
  float epsilon_;
  int64_t width_;
};

}  // namespace lockstep::cpu
