#include "check/delta/delta.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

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
      const double gate = shape.has_channel_decay() || shape.sigmoid_gate ? sigmoid(z) : silu(z);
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

namespace {

// `common` is the share of each row that all have.
Table unit_rows(Random& random, int count, float common) {
  const Table shared = random.normal_table(1, kScanHeadSize);
  Table rows = random.normal_table(count, kScanHeadSize);
  for (int i = 0; i < count; ++i) {
    const std::span<float> row = rows.row(i);
    for (int j = 0; j < kScanHeadSize; ++j) row[j] = (1 - common) * row[j] + common * shared.values[j];
    const float length = std::sqrt(std::inner_product(row.begin(), row.end(), row.begin(), 0.0F));
    for (float& value : row) value /= length;
  }
  return rows;
}

// Each channel has its own strongest decay, and the first has -20.
Table strong_decays(Random& random, int count, int width) {
  std::vector<float> strongest = random.uniform_vector(width, -12, 0);
  strongest[0] = 0;
  Table logs(count, width);
  for (size_t i = 0; i < logs.values.size(); ++i) {
    logs.values[i] = -20 * std::exp(strongest[i % width] + std::min(random.uniform(-10, 1), 0.0F));
  }
  return logs;
}

oracle::HeadTokens random_tokens(Random& random, const ScanCase& setup, int count) {
  const int decays = setup.per_channel ? kScanHeadSize : 1;
  const auto uniform = [&](int width, float low, float high) { return random.uniform_table(count, width, low, high); };
  oracle::HeadTokens tokens;
  if (setup.inputs == ScanInputs::kSmall) {
    tokens = {uniform(kScanHeadSize, -0.1F, 0.1F), uniform(kScanHeadSize, -0.1F, 0.1F),
              uniform(kScanHeadSize, -0.1F, 0.1F), uniform(decays, -0.15F, -0.05F), uniform(1, 0.3F, 0.7F)};
  } else if (setup.inputs == ScanInputs::kCorrelated) {
    tokens = {unit_rows(random, count, 0), unit_rows(random, count, 0.8F), random.normal_table(count, kScanHeadSize),
              uniform(decays, -0.003F, -0.0001F), uniform(1, 0.9F, 0.999F)};
  } else {
    tokens = {unit_rows(random, count, 0), unit_rows(random, count, 0), random.normal_table(count, kScanHeadSize),
              strong_decays(random, count, decays), uniform(1, 0.01F, 0.99F)};
  }
  for (float& value : tokens.queries.values) value /= std::sqrt(float{kScanHeadSize});
  return tokens;
}

}  // namespace

TestDelta::TestDelta(Backend& backend, Random& random, const DeltaShape& shape, float highest_rate, int layer)
    : TestDelta(backend,
                {shape, random.uniform_vector(shape.conv_width() * kConvTaps, -0.9F, 0.9F),
                 random.uniform_vector(shape.value_heads, -highest_rate, -highest_rate / 3),
                 random.uniform_vector(oracle::DeltaLayout(shape).decays, 0, 1),
                 random.uniform_vector(shape.head_size, 0.5F, 1.5F), kEpsilon},
                layer) {}

TestDelta::TestDelta(Backend& backend, oracle::DeltaLayer given, int layer) : host(std::move(given)) {
  weights = {layer,
             vectors.add(backend, host.conv),
             vectors.add(backend, host.decay_rate),
             vectors.add(backend, host.decay_bias),
             {vectors.add(backend, host.output_norm), host.epsilon}};
}

std::string ScanCase::name() const {
  const char* regime = std::array{"small", "correlated", "strong"}.at(static_cast<size_t>(inputs));
  return fmt::format("{}{}x{} {}", per_channel ? "KDA " : "", heads, kScanHeadSize, regime);
}

ScanProblem::ScanProblem(Random& random, const ScanCase& setup, int length) {
  const float bound = setup.inputs == ScanInputs::kSmall ? 0.1F : 1;
  for (int head = 0; head < setup.heads; ++head) {
    tokens.push_back(random_tokens(random, setup, length));
    states.push_back(random.uniform_table(kScanHeadSize, kScanHeadSize, -bound, bound));
  }
}

}  // namespace lockstep::check
