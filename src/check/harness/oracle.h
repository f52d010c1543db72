#pragma once

// The oracle: what each operation means, in scalar FP64. It shares no arithmetic with any back end but the block
// decoders. This file has the GEMMs and what all share; the other operations' oracles lie beside their cases.

#include <cmath>
#include <span>
#include <vector>

#include "backend/resources.h"
#include "check/harness/table.h"

namespace lockstep::check::oracle {

using Doubles = std::vector<double>;

inline Doubles widen(std::span<const float> values) { return {values.begin(), values.end()}; }
inline double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
inline double silu(double x) { return x * sigmoid(x); }
double dot(const Doubles& left, const Doubles& right);
// The mean of the first `size` entries of `values`, weighted by the softmax of `scores`.
Doubles weighted_mean(const Doubles& scores, const std::vector<const Doubles*>& values, size_t size);
Doubles rms_normalize(Doubles values, std::span<const float> weight, double epsilon);

Table project(const Table& in, const MatrixSource& matrix);
// Takes [gate | up] to activation(gate) * up.
Table gate(const Table& both, const Gating& gating = {});
Table project_groups(const Table& in, const GroupShape& shape, std::span<const float> weights);
Table add(Table left, const Table& right);

// What --activations does to a GEMM's inputs: the values that stand for `in` beside weights of an FP8 or NVFP4 type.
// This alone computes in FP32, because that decides which way a value near a tie is rounded.
Table quantize_inputs(Table in, DType weights);

}  // namespace lockstep::check::oracle
