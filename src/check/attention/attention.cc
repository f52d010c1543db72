#include "check/attention/attention.h"

#include <algorithm>
#include <cmath>

#include "base/parallel.h"

namespace lockstep::check {
namespace oracle {
namespace {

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
    const Doubles value = widen(row.subspan(key_at + layer.shape.kv_heads * size, size));
    history.values.push_back(layer.value_norm.empty() ? value : rms_normalize(value, layer.value_norm, kEpsilon));
  }
  return history;
}

}  // namespace

Doubles rotated_head(std::span<const float> head, std::span<const float> norm, const AttentionLayer& layer,
                     int position) {
  Doubles values = widen(head);
  if (!norm.empty()) values = rms_normalize(values, norm, kEpsilon);
  const int pairs = layer.shape.rotary_size / 2;
  for (int pair = 0; pair < pairs; ++pair) {
    const int axis = pair < layer.shape.spatial_pairs ? pair % 3 : 0;
    const double angle = static_cast<float>(layer.rope_position ? layer.rope_position(position)[axis] : position) *
                         layer.frequencies[pair];
    double& x = values[layer.shape.adjacent_pairs ? 2 * pair : pair];
    double& y = values[layer.shape.adjacent_pairs ? 2 * pair + 1 : pair + pairs];
    const double turned_x = x * std::cos(angle) - y * std::sin(angle);
    y = (y * std::cos(angle) + x * std::sin(angle)) * layer.shape.rotary_scale;
    x = turned_x * layer.shape.rotary_scale;
  }
  return values;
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
    Doubles scores;
    std::vector<const Doubles*> values;
    for (int seen = first; seen <= positions[row]; ++seen) {
      scores.push_back(dot(query, history.keys[seen]) * shape.score_scale);
      values.push_back(&history.values[seen]);
    }
    const Doubles nothing(size);
    if (!layer.sinks.empty()) {
      scores.push_back(layer.sinks[head]);
      values.push_back(&nothing);
    }
    const Doubles result = weighted_mean(scores, values, size);
    for (int j = 0; j < size; ++j) {
      out.row(row)[head * size + j] = static_cast<float>(result[j] * (shape.gated ? sigmoid(inputs[size + j]) : 1));
    }
  });
  return out;
}

}  // namespace oracle

TestAttention::TestAttention(Backend& backend, Random& random, const AttentionShape& shape, bool has_norms, int layer)
    : host{.shape = shape} {
  if (has_norms) {
    host.query_norm = random.uniform_vector(shape.head_size, 0.5F, 1.5F);
    host.key_norm = random.uniform_vector(shape.head_size, 0.5F, 1.5F);
  }
  const double base = random.uniform(1e4F, 1e6F);
  for (int pair = 0; pair < shape.rotary_size / 2; ++pair) {
    host.frequencies.push_back(static_cast<float>(std::pow(base, -2.0 * pair / shape.rotary_size)));
  }
  upload(backend, layer);
}

void TestAttention::upload(Backend& backend, int layer) {
  weights = {layer,
             {vectors.add(backend, host.query_norm), kEpsilon},
             {vectors.add(backend, host.key_norm), kEpsilon},
             vectors.add(backend, host.frequencies),
             {vectors.add(backend, host.value_norm), kEpsilon},
             vectors.add(backend, host.sinks)};
}

}  // namespace lockstep::check
