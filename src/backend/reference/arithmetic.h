#pragma once

#include <span>
#include <vector>

#include "backend/backend.h"

namespace lockstep::reference {

using Floats = std::span<float>;
using ConstFloats = std::span<const float>;

struct HostVector final : Vector {
  std::vector<float> values;
};

inline ConstFloats values_of(const Vector* vector) { return static_cast<const HostVector*>(vector)->values; }

// A row-major table of FP32 values.
class Table {
 public:
  Table(int rows, int width) : width_(width), values_(static_cast<size_t>(rows) * width) {}

  int rows() const { return static_cast<int>(values_.size() / width_); }
  int width() const { return width_; }
  Floats row(int index) { return all().subspan(static_cast<size_t>(index) * width_, width_); }
  ConstFloats row(int index) const { return all().subspan(static_cast<size_t>(index) * width_, width_); }
  Floats all() { return values_; }
  ConstFloats all() const { return values_; }

 private:
  int width_;
  std::vector<float> values_;
};

// Fails unless the rows have that width.
void check_width(const Table& table, int width);

// Part `index` of values that lie in runs of `size`.
template <class T>
std::span<T> run(std::span<T> values, int index, int size) {
  return values.subspan(static_cast<size_t>(index) * size, size);
}

float dot(ConstFloats left, ConstFloats right);
// sum += factor * values
void add_scaled(Floats sum, float factor, ConstFloats values);
void rms_normalize(Floats values, const Norm& norm);
void softmax(Floats values);
float sigmoid(float x);
inline float silu(float x) { return x * sigmoid(x); }
float gated(float gate, float up, const Gating& gating);

// Threads cost more than they save below about a million operations.
inline int threads_for(int64_t operations, int threads) { return operations < (1 << 20) ? 1 : threads; }

}  // namespace lockstep::reference
