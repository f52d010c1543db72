#include "check/harness/oracle.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numbers>
#include <numeric>

#include "base/integers.h"
#include "base/parallel.h"
#include "formats/scalars.h"

namespace lockstep::check::oracle {
namespace {

double gelu(double x) { return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x))); }

double quick_gelu(double x) { return x * sigmoid(1.702 * x); }

// Tokens go through a weight row in groups, which keeps several independent sums in flight.
constexpr int kGroupTokens = 8;
using TokenGroup = std::vector<std::array<double, kGroupTokens>>;

std::vector<TokenGroup> group_tokens(const Table& in) {
  std::vector<TokenGroup> groups(ceil_div(in.rows(), kGroupTokens), TokenGroup(in.width));
  for (int token = 0; token < in.rows(); ++token) {
    for (int i = 0; i < in.width; ++i) groups[token / kGroupTokens][i][token % kGroupTokens] = in.row(token)[i];
  }
  return groups;
}

void fill_column(const std::vector<TokenGroup>& groups, std::span<const float> weights, double bias, int column,
                 Table& out) {
  for (int first = 0; first < out.rows(); first += kGroupTokens) {
    const TokenGroup& group = groups[first / kGroupTokens];
    std::array<double, kGroupTokens> sums{};
    for (size_t i = 0; i < weights.size(); ++i) {
#pragma GCC unroll 8
      for (int token = 0; token < kGroupTokens; ++token) sums[token] += group[i][token] * weights[i];
    }
    for (int token = first; token < std::min(out.rows(), first + kGroupTokens); ++token) {
      out.row(token)[column] = static_cast<float>(sums[token - first] + bias);
    }
  }
}

float peak_of(std::span<const float> values) {
  float peak = 0x1p-100F;
  for (const float value : values) peak = std::max(peak, std::abs(value));
  return peak;
}

void round_to_fp8(std::span<float> row) {
  const float scale = peak_of(row) * (1 / kE4m3Max);
  for (float& value : row) value = e4m3_to_float(float_to_e4m3(value * (1 / scale))) * scale;
}

void round_to_nvfp4(std::span<float> row) {
  constexpr int kGroup = 16;
  const float row_scale = peak_of(row) * (1 / (kE4m3Max * kE2m1Max));
  const float factor = 1 / row_scale;
  for (size_t first = 0; first < row.size(); first += kGroup) {
    const std::span<float> group = row.subspan(first, kGroup);
    const float scale = e4m3_to_float(float_to_e4m3(peak_of(group) * factor / kE2m1Max));
    for (float& value : group) {
      value = scale > 0 ? e2m1_to_float(float_to_e2m1(value * (factor / scale))) * scale * row_scale : 0;
    }
  }
}

}  // namespace

double dot(const Doubles& left, const Doubles& right) {
  return std::inner_product(left.begin(), left.end(), right.begin(), 0.0);
}

Doubles weighted_mean(const Doubles& scores, const std::vector<const Doubles*>& values, size_t size) {
  const double best = *std::ranges::max_element(scores);
  Doubles sum(size);
  double total = 0;
  for (size_t j = 0; j < scores.size(); ++j) {
    const double weight = std::exp(scores[j] - best);
    total += weight;
    for (size_t i = 0; i < size; ++i) sum[i] += weight * (*values[j])[i];
  }
  for (double& value : sum) value /= total;
  return sum;
}

Doubles rms_normalize(Doubles values, std::span<const float> weight, double epsilon) {
  const double scale = 1 / std::sqrt(dot(values, values) / static_cast<double>(values.size()) + epsilon);
  for (size_t i = 0; i < values.size(); ++i) values[i] *= scale * weight[i];
  return values;
}

Table project(const Table& in, const MatrixSource& matrix) {
  int width = 0;
  for (const MatrixView& part : matrix.parts) width += part.rows;
  const std::vector<TokenGroup> groups = group_tokens(in);
  Table out(in.rows(), width);
  int first = 0;
  for (const MatrixView& part : matrix.parts) {
    constexpr int kBandRows = 128;
    parallel_for(ceil_div(part.rows, kBandRows), [&](int64_t band) {
      std::vector<float> weights(part.cols);
      for (int row = static_cast<int>(band) * kBandRows; row < part.rows && row / kBandRows == band; ++row) {
        dequantize_row(part, row, weights);
        fill_column(groups, weights, matrix.bias.empty() ? 0 : matrix.bias[first + row], first + row, out);
      }
    });
    first += part.rows;
  }
  return out;
}

Table project_groups(const Table& in, const GroupShape& shape, std::span<const float> weights) {
  Table out(in.rows(), shape.groups * shape.outputs);
  for (int group = 0; group < shape.groups; ++group) {
    const auto groups = group_tokens(in.columns(shape.first_input + group * shape.input_stride, shape.inputs));
    for (int output = group * shape.outputs; output < (group + 1) * shape.outputs; ++output) {
      fill_column(groups, weights.subspan(static_cast<size_t>(output) * shape.inputs, shape.inputs), 0, output, out);
    }
  }
  return out;
}

Table gate(const Table& both, const Gating& gating) {
  const float limit = gating.limit > 0 ? gating.limit : std::numeric_limits<float>::infinity();
  const auto activation = gating.activation == Activation::kGelu        ? gelu
                          : gating.activation == Activation::kQuickGelu ? quick_gelu
                                                                        : silu;
  Table out(both.rows(), both.width / 2);
  for (int i = 0; i < out.rows(); ++i) {
    for (int j = 0; j < out.width; ++j) {
      const double up = std::clamp(both.row(i)[out.width + j], -limit, limit) + double{gating.up_offset};
      out.row(i)[j] = static_cast<float>(activation(std::min(both.row(i)[j], limit)) * up);
    }
  }
  return out;
}

Table add(Table left, const Table& right) {
  for (size_t i = 0; i < left.values.size(); ++i) left.values[i] += right.values[i];
  return left;
}

Table quantize_inputs(Table in, DType weights) {
  for (int i = 0; i < in.rows(); ++i) (weights == DType::kFp8 ? round_to_fp8 : round_to_nvfp4)(in.row(i));
  return in;
}

}  // namespace lockstep::check::oracle
