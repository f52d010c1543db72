#include "backend/reference/vision.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>
#include <utility>

#include "backend/common/validation.h"
#include "backend/common/vision_validation.h"
#include "backend/reference/operations.h"
#include "base/parallel.h"

namespace lockstep::reference {
namespace {

using enum RowsKind;

const Table& table_of(const Rows& rows) { return static_cast<const HostRows&>(rows).table; }
Table& table_of(Rows& rows) { return static_cast<HostRows&>(rows).table; }

ConstFloats sized_values(const Vector* vector, int64_t size) {
  if (vector == nullptr || std::ssize(values_of(vector)) != size) fail("an operation needs a vector of {}", size);
  return values_of(vector);
}

float gelu_of(Gelu kind, float x) {
  if (kind == Gelu::kExact) return static_cast<float>(x * std::erfc(-x / std::numbers::sqrt2) / 2);
  return x * sigmoid(1.5957691216F * (x + 0.044715F * x * x * x));
}

void rotate(Floats head, const PatchAttentionShape& shape, ConstFloats rotations, int y, int x) {
  for (int pair = 0; pair < shape.head_size / 2; ++pair) {
    const ConstFloats turn = run(rotations, shape.rotation(pair, y, x), 2);
    float& first = head[shape.pair_start(pair)];
    float& second = head[shape.pair_start(pair) + shape.pair_gap()];
    const float old = first;
    first = old * turn[0] - second * turn[1];
    second = second * turn[0] + old * turn[1];
  }
}

class ReferenceVision final : public VisionOperations {
 public:
  ReferenceVision(HostSteps& steps, int threads) : steps_(steps), threads_(threads) {}

  void cut_patches(const Image& picture, int patch_size, const PatchGrid& grid, const PixelScale& scale,
                   Rows& out) override {
    validate_patches(picture, patch_size, grid, out);
    Table patches(grid.patches(), out.width);
    for (int patch = 0; patch < grid.patches(); ++patch) {
      for (int i = 0; i < 3 * patch_size * patch_size; ++i) {
        const int64_t y = grid.y(patch) * patch_size + i / 3 / patch_size;
        const int64_t x = grid.x(patch) * patch_size + i / 3 % patch_size;
        const auto byte = static_cast<float>(picture.rgb[3 * (y * picture.width + x) + i % 3]);
        patches.row(patch)[i] = (byte - scale.mean[i % 3]) / scale.deviation[i % 3];
      }
    }
    store(std::move(patches), out, kActivation);
  }

  void add_positions(const PatchGrid& grid, PositionTable kind, int side, const Vector& table,
                     Rows& residual) override {
    const ConstFloats rows = sized_values(&table, validate_positions(grid, kind, side, residual));
    for (int patch = 0; patch < grid.patches(); ++patch) {
      const PositionTaps taps = position_taps(kind, side, grid, patch);
      for (int tap = 0; tap < 4; ++tap) {
        add_scaled(table_of(residual).row(patch), taps.weights[tap], run(rows, taps.rows[tap], residual.width));
      }
    }
  }

  void add_layer_normalize(const Rows* update, Rows& residual, const LayerNorm& norm, Rows& out) override {
    validate_layer_norm(update, residual, norm, out);
    const ConstFloats weight = sized_values(norm.weight, norm.size);
    const ConstFloats bias = sized_values(norm.bias, norm.size);
    if (update != nullptr) add_scaled(table_of(residual).values, 1, table_of(*update).values);
    Table runs(table_of(residual).values, norm.size);
    for (int index = 0; index < runs.rows(); ++index) {
      const Floats values = runs.row(index);
      const auto mean = static_cast<float>(std::accumulate(values.begin(), values.end(), 0.0) / norm.size);
      for (float& value : values) value -= mean;
      const float scale = 1 / std::sqrt(dot(values, values) / static_cast<float>(norm.size) + norm.epsilon);
      for (int i = 0; i < norm.size; ++i) values[i] = values[i] * scale * weight[i] + bias[i];
    }
    store(Table(std::move(runs.values), out.width), out, kActivation);
  }

  void gelu(Gelu kind, const Rows& in, Rows& out) override {
    const bool is_gated = validate_gelu(in, out);
    Table result(in.count, out.width);
    for (int row = 0; row < in.count; ++row) {
      const ConstFloats from = table_of(in).row(row);
      for (int i = 0; i < out.width; ++i) {
        result.row(row)[i] = gelu_of(kind, from[i]) * (is_gated ? from[out.width + i] : 1);
      }
    }
    store(std::move(result), out, kActivation);
  }

  void clamp(const Rows& in, float low, float high, Rows& out, int first_column) override {
    validate_clamp(in, low, high, out, first_column);
    out.count = in.count;
    table_of(out).values.resize(static_cast<size_t>(in.count) * out.width);
    for (int row = 0; row < in.count; ++row) {
      std::ranges::transform(table_of(in).row(row), table_of(out).row(row).begin() + first_column,
                             [&](float value) { return std::clamp(value, low, high); });
    }
  }

  void attend(Rows& projected, const PatchGrid& grid, const PatchAttention& attention, Rows& out) override {
    const PatchAttentionShape& shape = attention.shape;
    const int64_t rotation_values = validate_attention(projected, grid, attention, out);
    const int patches = grid.patches();
    Table inputs = table_of(projected);
    // Queries, keys and values are parts 0, 1 and 2.
    const auto head_of = [&](int patch, int part, int head) {
      return run(inputs.row(patch), part * shape.heads + head, shape.head_size);
    };
    for (int patch = 0; patch < patches; ++patch) {
      for (int index = 0; index < 3 * shape.heads; ++index) {
        const int part = index / shape.heads;
        const Floats head = head_of(patch, part, index % shape.heads);
        if (attention.norms[0].weight != nullptr) rms_normalize(head, attention.norms[part]);
        if (part == 2 || shape.rope == PatchRope::kNone) continue;
        rotate(head, shape, sized_values(attention.rotations, rotation_values), grid.y(patch), grid.x(patch));
      }
    }
    Table result(patches, shape.output_width());
    const auto attend_head = [&](int64_t task) {
      const auto head = static_cast<int>(task / patches);
      const auto patch = static_cast<int>(task % patches);
      std::vector<float> scores(patches);
      for (int i = 0; i < patches; ++i)
        scores[i] = dot(head_of(patch, 0, head), head_of(i, 1, head)) * shape.score_scale;
      softmax(scores);
      const Floats sum = run(result.row(patch), head, shape.head_size);
      for (int i = 0; i < patches; ++i) add_scaled(sum, scores[i], head_of(i, 2, head));
    };
    parallel_for(int64_t{patches} * shape.heads, attend_head,
                 threads_for(int64_t{patches} * patches * shape.output_width(), threads_));
    store(std::move(result), out, kActivation);
  }

  void pool(const Rows& residual, int count, const Vector& scale, const Vector& bias, Rows& pooled) override {
    validate_pool(residual, count, pooled);
    const ConstFloats scales = sized_values(&scale, residual.width);
    const ConstFloats biases = sized_values(&bias, residual.width);
    Table sums(residual.count / count, residual.width);
    for (int row = 0; row < residual.count; ++row) add_scaled(sums.row(row / count), 1, table_of(residual).row(row));
    for (size_t i = 0; i < sums.values.size(); ++i) {
      sums.values[i] = sums.values[i] * scales[i % sums.width] + biases[i % sums.width];
    }
    store(std::move(sums), pooled, kFloat);
  }

  void keep_features(const Rows& features) override {
    require_kind(features, kFloat);
    steps_.result().hidden = table_of(features).values;
  }

  void add_embeddings(int part, Rows& residual) override {
    const Step& step = steps_.step();
    validate_added_embeddings(step, part, residual);
    for (int i = 0; i < std::ssize(step.embedded_rows); ++i) {
      add_scaled(table_of(residual).row(step.embedded_rows[i]), 1,
                 run(ConstFloats(step.embeddings), i * step.embedding_parts + part, residual.width));
    }
  }

 private:
  HostSteps& steps_;
  int threads_;
};

}  // namespace

std::unique_ptr<VisionOperations> make_vision_operations(HostSteps& steps, int threads) {
  return std::make_unique<ReferenceVision>(steps, threads);
}

}  // namespace lockstep::reference
