#include "check/harness/oracle.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numbers>
#include <numeric>

#include "base/parallel.h"

namespace lockstep::check::oracle {
namespace {

using Doubles = std::vector<double>;

Doubles widen(std::span<const float> values) { return {values.begin(), values.end()}; }
double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
double silu(double x) { return x * sigmoid(x); }
double gelu(double x) { return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x))); }
double dot(const Doubles& a, const Doubles& b) { return std::inner_product(a.begin(), a.end(), b.begin(), 0.0); }

void add_scaled(Doubles& sum, double factor, const Doubles& values) {
  for (size_t i = 0; i < sum.size(); ++i) sum[i] += factor * values[i];
}

void rms_normalize(Doubles& values, std::span<const float> weight, double epsilon) {
  const double scale = 1 / std::sqrt(dot(values, values) / static_cast<double>(values.size()) + epsilon);
  for (size_t i = 0; i < values.size(); ++i) values[i] *= scale * weight[i];
}

void softmax(Doubles& values) {
  const double best = *std::max_element(values.begin(), values.end());
  for (double& value : values) value = std::exp(value - best);
  const double total = std::accumulate(values.begin(), values.end(), 0.0);
  for (double& value : values) value /= total;
}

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

Doubles rotated_head(std::span<const float> head, std::span<const float> norm, const AttentionLayer& layer,
                     int position) {
  Doubles values = widen(head);
  if (!norm.empty()) rms_normalize(values, norm, layer.epsilon);
  const int pairs = layer.shape.rotary_size / 2;
  for (int pair = 0; pair < pairs; ++pair) {
    const double angle = static_cast<float>(position) * layer.frequencies[pair];
    double& x = values[layer.shape.adjacent_pairs ? 2 * pair : pair];
    double& y = values[layer.shape.adjacent_pairs ? 2 * pair + 1 : pair + pairs];
    const double turned_x = x * std::cos(angle) - y * std::sin(angle);
    y = (y * std::cos(angle) + x * std::sin(angle)) * layer.shape.rotary_scale;
    x = turned_x * layer.shape.rotary_scale;
  }
  return values;
}

struct HeadHistory {
  std::vector<Doubles> keys;
  std::vector<Doubles> values;
};

HeadHistory history_of(const Table& projected, const AttentionLayer& layer, int kv_head) {
  const int size = layer.shape.head_size;
  const int key_at = layer.shape.query_width() + kv_head * size;
  HeadHistory history;
  for (int position = 0; position < projected.rows(); ++position) {
    const std::span<const float> row = projected.row(position);
    history.keys.push_back(rotated_head(row.subspan(key_at, size), layer.key_norm, layer, position));
    history.values.push_back(widen(row.subspan(key_at + layer.shape.kv_heads * size, size)));
    if (!layer.value_norm.empty()) rms_normalize(history.values.back(), layer.value_norm, layer.epsilon);
  }
  return history;
}

}  // namespace

Table normalize(const Table& in, std::span<const float> weight, float epsilon) {
  Table out(0, in.width);
  for (int i = 0; i < in.rows(); ++i) {
    Doubles values = widen(in.row(i));
    rms_normalize(values, weight, epsilon);
    out.values.insert(out.values.end(), values.begin(), values.end());
  }
  return out;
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

Table gate(const Table& both, const Gating& gating) {
  const float limit = gating.limit > 0 ? gating.limit : std::numeric_limits<float>::infinity();
  const auto activation = gating.activation == Activation::kGelu ? gelu : silu;
  Table out(both.rows(), both.width / 2);
  for (int i = 0; i < out.rows(); ++i) {
    for (int j = 0; j < out.width; ++j) {
      const double up = std::clamp(both.row(i)[out.width + j], -limit, limit);
      out.row(i)[j] = static_cast<float>(activation(std::min(both.row(i)[j], limit)) * up);
    }
  }
  return out;
}

Table add(Table left, const Table& right) {
  for (size_t i = 0; i < left.values.size(); ++i) left.values[i] += right.values[i];
  return left;
}

Table attend(const Table& projected, const AttentionLayer& layer, std::span<const int> positions) {
  const AttentionShape& shape = layer.shape;
  const int size = shape.head_size;
  std::vector<HeadHistory> histories(shape.kv_heads);
  parallel_for(shape.kv_heads, [&](int64_t head) { histories[head] = history_of(projected, layer, int(head)); });
  Table out(static_cast<int>(positions.size()), shape.output_width());
  parallel_for(int64_t{out.rows()} * shape.heads, [&](int64_t task) {
    const int row = static_cast<int>(task % out.rows());
    const int head = static_cast<int>(task / out.rows());
    const HeadHistory& history = histories[head / (shape.heads / shape.kv_heads)];
    const auto inputs = projected.row(positions[row]).subspan(size_t(head) * shape.query_width() / shape.heads);
    const Doubles query = rotated_head(inputs.first(size), layer.query_norm, layer, positions[row]);
    const int first = shape.window > 0 ? std::max(0, positions[row] + 1 - shape.window) : 0;
    Doubles scores(positions[row] + 1 - first);
    for (size_t i = 0; i < scores.size(); ++i) scores[i] = dot(query, history.keys[first + i]) * shape.score_scale;
    softmax(scores);
    Doubles result(size);
    for (size_t i = 0; i < scores.size(); ++i) add_scaled(result, scores[i], history.values[first + i]);
    for (int j = 0; j < size; ++j) {
      out.row(row)[head * size + j] = static_cast<float>(result[j] * (shape.gated ? sigmoid(inputs[size + j]) : 1));
    }
  });
  return out;
}

}  // namespace lockstep::check::oracle
