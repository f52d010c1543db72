#include "backend/reference/arithmetic.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "backend/sampling/math.h"
#include "base/parallel.h"

namespace lockstep::reference {
namespace {

float exp_negative(float gap) { return gap > 87 ? 0 : sampling::exp_negative(gap); }

float gated_value(float gate, float up, const Gating& gating) {
  if (gating.limit > 0) {
    gate = std::min(gate, gating.limit);
    up = std::clamp(up, -gating.limit, gating.limit);
  }
  if (gating.up_offset != 0) up += gating.up_offset;
  if (gating.activation == Activation::kSilu) return silu(gate) * up;
  if (gating.activation == Activation::kQuickGelu) return gate * sigmoid(kQuickGeluSlope * gate) * up;
  // (1 + tanh(y)) / 2 = sigmoid(2 y)
  return gate * sigmoid(1.5957691216F * (gate + 0.044715F * gate * gate * gate)) * up;
}

}  // namespace

void check_width(const Table& table, int width) {
  if (table.width != width) fail("an operation needs rows of {} values, not {}", width, table.width);
}

float dot(ConstFloats left, ConstFloats right) {
  // Separate sums let the compiler vectorise, and they round less than one long sum.
  constexpr size_t kLanes = 16;
  std::array<float, kLanes> sums{};
  const size_t whole = left.size() / kLanes * kLanes;
  for (size_t start = 0; start < whole; start += kLanes) {
#pragma GCC unroll 16
    for (size_t lane = 0; lane < kLanes; ++lane) sums[lane] += left[start + lane] * right[start + lane];
  }
  float total = 0;
  for (const float sum : sums) total += sum;
  for (size_t i = whole; i < left.size(); ++i) total += left[i] * right[i];
  return total;
}

void add_scaled(Floats sum, float factor, ConstFloats values) {
  for (size_t i = 0; i < sum.size(); ++i) sum[i] += factor * values[i];
}

void rms_normalize(Floats values, const Norm& norm) {
  const ConstFloats weight = values_of(norm.weight);
  if (weight.size() != values.size()) fail("a norm of {} weights cannot scale {} values", weight.size(), values.size());
  const float squares = dot(values, values);
  const float scale =
      std::isinf(squares) ? NAN : 1 / std::sqrt(squares / static_cast<float>(values.size()) + norm.epsilon);
  for (size_t i = 0; i < values.size(); ++i) values[i] = values[i] * scale * weight[i];
}

void softmax(Floats values) {
  const float best = *std::max_element(values.begin(), values.end());
  double total = 0;
  for (float& value : values) {
    value = exp_negative(best - value);
    total += value;
  }
  for (float& value : values) value /= static_cast<float>(total);
}

float sigmoid(float x) {
  const float small = exp_negative(std::abs(x));
  return (x < 0 ? small : 1) / (1 + small);
}

Table gated(const Table& both, const Gating& gating) {
  Table out(both.rows(), both.width / 2);
  for (int i = 0; i < out.rows(); ++i) {
    for (int j = 0; j < out.width; ++j) out.row(i)[j] = gated_value(both.row(i)[j], both.row(i)[out.width + j], gating);
  }
  return out;
}

Table multiply(const Table& in, std::span<const MatrixView> parts, int threads) {
  int outputs = 0;
  for (const MatrixView& part : parts) {
    if (part.cols != in.width) fail("rows of {} values cannot meet a matrix of {} columns", in.width, part.cols);
    outputs += part.rows;
  }
  Table out(in.rows(), outputs);
  int first_output = 0;
  for (const MatrixView& part : parts) {
    constexpr int kBand = 16;
    const auto multiply_band = [&](int64_t band) {
      const int first = static_cast<int>(band) * kBand;
      Table weights(std::min(kBand, part.rows - first), part.cols);
      for (int i = 0; i < weights.rows(); ++i) dequantize_row(part, first + i, weights.row(i));
      for (int token = 0; token < in.rows(); ++token) {
        const Floats results = out.row(token).subspan(first_output + first, weights.rows());
        for (int i = 0; i < weights.rows(); ++i) results[i] = dot(weights.row(i), in.row(token));
      }
    };
    parallel_for(ceil_div(part.rows, kBand), multiply_band,
                 threads_for(int64_t{in.rows()} * part.rows * part.cols, threads));
    first_output += part.rows;
  }
  return out;
}

Table multiply_groups(const Table& in, const GroupShape& shape, ConstFloats values) {
  const int needed = shape.first_input + (shape.groups - 1) * shape.input_stride + shape.inputs;
  if (needed > in.width) fail("a grouped GEMM reads {} values of rows of {}", needed, in.width);
  Table out(in.rows(), shape.groups * shape.outputs);
  for (int token = 0; token < in.rows(); ++token) {
    for (int i = 0; i < out.width; ++i) {
      const int first = shape.first_input + i / shape.outputs * shape.input_stride;
      out.row(token)[i] = dot(run(values, i, shape.inputs), in.row(token).subspan(first, shape.inputs));
    }
  }
  return out;
}

}  // namespace lockstep::reference
