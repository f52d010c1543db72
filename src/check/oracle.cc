#include "check/oracle.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "base/parallel.h"

namespace lockstep::check::oracle {
namespace {

using Doubles = std::vector<double>;

Doubles widen(std::span<const float> values) { return {values.begin(), values.end()}; }
double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
double silu(double x) { return x * sigmoid(x); }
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

Table run_expert(const Table& in, const ExpertSource& expert) {
  return project(gate(project(in, {{expert.gate, expert.up}})), {{expert.down}});
}

// The weight of every expert for one token; 0 for those not chosen.
Doubles routing_weights(std::span<const float> logits, const ExpertShape& shape) {
  std::vector<int> order(shape.experts);
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return logits[a] > logits[b]; });
  Doubles weights = widen(logits);
  softmax(weights);
  for (int rank = shape.active; rank < shape.experts; ++rank) weights[order[rank]] = 0;
  const double total = shape.renormalize ? std::accumulate(weights.begin(), weights.end(), 0.0) : 1;
  for (double& weight : weights) weight /= total;
  return weights;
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
  }
  return history;
}

Doubles convolved_head(const Table& projected, const DeltaLayer& layer, int position, int head) {
  Doubles values(layer.shape.head_size);
  for (int i = 0; i < layer.shape.head_size; ++i) {
    const int channel = head * layer.shape.head_size + i;
    for (int tap = std::max(0, kConvTaps - 1 - position); tap < kConvTaps; ++tap) {
      values[i] +=
          double{layer.conv[channel * kConvTaps + tap]} * projected.row(position - kConvTaps + 1 + tap)[channel];
    }
    values[i] = silu(values[i]);
  }
  return values;
}

Doubles with_length(Doubles values, double length) {
  const double scale = length / std::sqrt(dot(values, values) + 1e-6);
  for (double& value : values) value *= scale;
  return values;
}

void scan_head(const Table& projected, const DeltaLayer& layer, int head, Table& out) {
  const DeltaShape& shape = layer.shape;
  const int size = shape.head_size;
  const int key_head = shape.tiled_heads ? head % shape.key_heads : head / (shape.value_heads / shape.key_heads);
  std::vector<Doubles> state(size, Doubles(size));
  for (int position = 0; position < projected.rows(); ++position) {
    const Doubles query = with_length(convolved_head(projected, layer, position, key_head), 1 / std::sqrt(size));
    const Doubles key = with_length(convolved_head(projected, layer, position, shape.key_heads + key_head), 1);
    const std::span<const float> gates = projected.row(position).subspan(shape.conv_width());
    const double a = double{gates[shape.output_width() + head]} + layer.decay_bias[head];
    const double decay = std::exp(layer.decay_rate[head] * std::log1p(std::exp(a)));
    const double beta = sigmoid(gates[shape.output_width() + shape.value_heads + head]);

    Doubles correction = convolved_head(projected, layer, position, 2 * shape.key_heads + head);
    for (int i = 0; i < size; ++i) add_scaled(correction, -decay * key[i], state[i]);
    Doubles result(size);
    for (int i = 0; i < size; ++i) {
      for (int j = 0; j < size; ++j) {
        state[i][j] = decay * state[i][j] + key[i] * beta * correction[j];
        result[j] += query[i] * state[i][j];
      }
    }
    rms_normalize(result, layer.output_norm, layer.epsilon);
    for (int j = 0; j < size; ++j) {
      out.row(position)[head * size + j] = static_cast<float>(result[j] * silu(gates[head * size + j]));
    }
  }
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

Table gate(const Table& both) {
  Table out(both.rows(), both.width / 2);
  for (int i = 0; i < out.rows(); ++i) {
    for (int j = 0; j < out.width; ++j) {
      out.row(i)[j] = static_cast<float>(silu(both.row(i)[j]) * both.row(i)[out.width + j]);
    }
  }
  return out;
}

Table add(Table left, const Table& right) {
  for (size_t i = 0; i < left.values.size(); ++i) left.values[i] += right.values[i];
  return left;
}

Table mix_experts(const Table& in, const ExpertsSource& source) {
  const Table logits = project(in, {{source.router}});
  std::vector<Doubles> weights;
  for (int token = 0; token < in.rows(); ++token) weights.push_back(routing_weights(logits.row(token), source.shape));
  std::vector<Doubles> sums(in.rows(), Doubles(in.width));
  for (int expert = 0; expert < source.shape.experts; ++expert) {
    std::vector<int> tokens;
    for (int token = 0; token < in.rows(); ++token) {
      if (weights[token][expert] != 0) tokens.push_back(token);
    }
    if (tokens.empty()) continue;
    const Table results = run_expert(in.gather(tokens), source.routed[expert]);
    for (int i = 0; i < results.rows(); ++i) {
      add_scaled(sums[tokens[i]], weights[tokens[i]][expert], widen(results.row(i)));
    }
  }
  if (source.shape.shared_width > 0) {
    const Table results = run_expert(in, source.shared);
    const Table gates = project(in, {{source.shared_router}});
    for (int i = 0; i < in.rows(); ++i) add_scaled(sums[i], sigmoid(gates.values[i]), widen(results.row(i)));
  }
  Table out(0, in.width);
  for (const Doubles& sum : sums) out.values.insert(out.values.end(), sum.begin(), sum.end());
  return out;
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
    Doubles scores(positions[row] + 1);
    for (size_t i = 0; i < scores.size(); ++i) scores[i] = dot(query, history.keys[i]) * shape.score_scale;
    softmax(scores);
    Doubles result(size);
    for (size_t i = 0; i < scores.size(); ++i) add_scaled(result, scores[i], history.values[i]);
    for (int j = 0; j < size; ++j) {
      out.row(row)[head * size + j] = static_cast<float>(result[j] * (shape.gated ? sigmoid(inputs[size + j]) : 1));
    }
  });
  return out;
}

Table delta_rule(const Table& projected, const DeltaLayer& layer) {
  Table out(projected.rows(), layer.shape.output_width());
  parallel_for(layer.shape.value_heads,
               [&](int64_t head) { scan_head(projected, layer, static_cast<int>(head), out); });
  return out;
}

}  // namespace lockstep::check::oracle
