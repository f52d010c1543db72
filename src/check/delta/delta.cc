#include "check/delta/delta.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/parallel.h"

namespace lockstep::check {
namespace oracle {
namespace {

double softplus(double x) { return x > 40 ? x : std::log1p(std::exp(x)); }

// `head` counts through the heads of q, then of k, then of v.
Doubles convolved_head(const Table& inputs, const DeltaLayer& layer, int position, int head) {
  Doubles values(layer.shape.head_size);
  for (int i = 0; i < layer.shape.head_size; ++i) {
    const int channel = head * layer.shape.head_size + i;
    for (int tap = std::max(0, kConvTaps - 1 - position); tap < kConvTaps; ++tap) {
      values[i] += double{layer.conv[channel * kConvTaps + tap]} * inputs.row(position - kConvTaps + 1 + tap)[channel];
    }
    values[i] = silu(values[i]);
  }
  return values;
}

Doubles with_length(Doubles values, double length) {
  const double scale = length / std::sqrt(std::inner_product(values.begin(), values.end(), values.begin(), 1e-6));
  for (double& value : values) value *= scale;
  return values;
}

void run_head(const Table& inputs, const DeltaLayer& layer, int head, Table& out) {
  const DeltaShape& shape = layer.shape;
  const int size = shape.head_size;
  const int first_z = DeltaLayout(shape).first_z;
  const Table outputs = scan_in_order<double>(head_tokens(inputs, layer, head), Table(size, size)).outputs;
  for (int position = 0; position < inputs.rows(); ++position) {
    const Doubles normalized = rms_normalize(widen(outputs.row(position)), layer.output_norm, layer.epsilon);
    for (int i = 0; i < size; ++i) {
      const double z = inputs.row(position)[first_z + head * size + i];
      const double gate = shape.has_channel_decay() ? sigmoid(z) : silu(z);
      out.row(position)[head * size + i] = static_cast<float>(normalized[i] * gate);
    }
  }
}

}  // namespace

template <class Real>
HeadScan scan_in_order(const HeadTokens& tokens, const Table& state) {
  const int size = state.width;
  std::vector<Real> matrix(state.values.begin(), state.values.end());
  HeadScan scan{{tokens.count(), size}, state};
  for (int token = 0; token < tokens.count(); ++token) {
    std::vector<Real> update(tokens.values.row(token).begin(), tokens.values.row(token).end());
    for (int i = 0; i < size; ++i) {
      const Real decay = std::exp(Real{tokens.log_decays.row(token)[tokens.has_channel_decay() ? i : 0]});
      const Real key = tokens.keys.row(token)[i];
      for (int j = 0; j < size; ++j) {
        matrix[i * size + j] *= decay;
        update[j] -= key * matrix[i * size + j];
      }
    }
    std::vector<Real> output(size);
    for (int i = 0; i < size; ++i) {
      const Real key = Real{tokens.keys.row(token)[i]} * tokens.betas.values[token];
      const Real query = tokens.queries.row(token)[i];
      for (int j = 0; j < size; ++j) {
        matrix[i * size + j] += key * update[j];
        output[j] += query * matrix[i * size + j];
      }
    }
    std::ranges::copy(output, scan.outputs.row(token).begin());
  }
  std::ranges::copy(matrix, scan.state.values.begin());
  return scan;
}

template HeadScan scan_in_order<float>(const HeadTokens& tokens, const Table& state);
template HeadScan scan_in_order<double>(const HeadTokens& tokens, const Table& state);

DeltaLayout::DeltaLayout(const DeltaShape& shape)
    : decays(shape.has_channel_decay() ? shape.output_width() : shape.value_heads),
      first_z(shape.has_channel_decay() ? shape.projected_width() : shape.conv_width()),
      first_a(first_z + shape.output_width()),
      first_b(shape.projected_width() - shape.value_heads),
      width(std::max(first_a + decays, shape.projected_width())) {}

HeadTokens head_tokens(const Table& inputs, const DeltaLayer& layer, int head) {
  const DeltaShape& shape = layer.shape;
  const DeltaLayout layout(shape);
  const int size = shape.head_size;
  const int count = inputs.rows();
  const int decays = shape.has_channel_decay() ? size : 1;
  const int key_head = shape.tiled_heads ? head % shape.key_heads : head / (shape.value_heads / shape.key_heads);
  const double rate = layer.decay_rate[head];
  HeadTokens tokens{{count, size}, {count, size}, {count, size}, {count, decays}, {count, 1}};
  for (int position = 0; position < count; ++position) {
    const auto convolved = [&](int index) { return convolved_head(inputs, layer, position, index); };
    std::ranges::copy(with_length(convolved(key_head), 1 / std::sqrt(size)), tokens.queries.row(position).begin());
    std::ranges::copy(with_length(convolved(shape.key_heads + key_head), 1), tokens.keys.row(position).begin());
    std::ranges::copy(convolved(2 * shape.key_heads + head), tokens.values.row(position).begin());
    const std::span<const float> row = inputs.row(position);
    for (int i = 0; i < decays; ++i) {
      const int index = head * decays + i;
      const double f = double{row[layout.first_a + index]} + layer.decay_bias[index];
      tokens.log_decays.row(position)[i] =
          static_cast<float>(shape.decay_floor < 0 ? shape.decay_floor * sigmoid(-rate * f) : rate * softplus(f));
    }
    tokens.betas.values[position] = static_cast<float>(sigmoid(row[layout.first_b + head]));
  }
  return tokens;
}

Table delta_layer(const Table& inputs, const DeltaLayer& layer) {
  Table out(inputs.rows(), layer.shape.output_width());
  parallel_for(layer.shape.value_heads, [&](int64_t head) { run_head(inputs, layer, static_cast<int>(head), out); });
  return out;
}

}  // namespace oracle

TestDelta::TestDelta(Backend& backend, Random& random, const DeltaShape& shape, float highest_rate, int layer)
    : host{shape,
           random.uniform_vector(shape.conv_width() * kConvTaps, -0.9F, 0.9F),
           random.uniform_vector(shape.value_heads, -highest_rate, -highest_rate / 3),
           random.uniform_vector(shape.has_channel_decay() ? shape.output_width() : shape.value_heads, 0, 1),
           random.uniform_vector(shape.head_size, 0.5F, 1.5F),
           kEpsilon} {
  weights = {layer,
             vectors.add(backend, host.conv),
             vectors.add(backend, host.decay_rate),
             vectors.add(backend, host.decay_bias),
             {vectors.add(backend, host.output_norm), kEpsilon}};
}

}  // namespace lockstep::check
