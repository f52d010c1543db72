#pragma once

#include <span>
#include <vector>

#include "backend/backend.h"
#include "backend/common/float_table.h"

namespace lockstep::reference {

using Table = FloatTable;
using Floats = std::span<float>;
using ConstFloats = std::span<const float>;

struct HostVector final : Vector {
  explicit HostVector(ConstFloats values) : values(values.begin(), values.end()) {}
  std::vector<float> values;
};

inline ConstFloats values_of(const Vector* vector) { return static_cast<const HostVector*>(vector)->values; }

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
// Takes rows of [gate | up] to gating(gate, up).
Table gated(const Table& both, const Gating& gating);

// in * parts^T, with the parts stacked by rows.
Table multiply(const Table& in, std::span<const MatrixView> parts, int threads);
Table multiply_groups(const Table& in, const GroupShape& shape, ConstFloats values);

// Threads cost more than they save below about a million operations.
inline int threads_for(int64_t operations, int threads) { return operations < (1 << 20) ? 1 : threads; }

}  // namespace lockstep::reference
