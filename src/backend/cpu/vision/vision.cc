#include "backend/cpu/vision/vision.h"

#include <algorithm>
#include <cmath>

#include "backend/common/vision_validation.h"
#include "backend/cpu/simd/scalar_math.h"
#include "backend/cpu/vision/patch_attention.h"

namespace lockstep::cpu {
namespace {

using enum RowsKind;

// The C library's erf differs between machines. This is Abramowitz and Stegun's 7.1.26, which is within 1.5e-7.
float exact_gelu(float x) {
  const float t = 1 / (1 + 0.23164189F * std::abs(x));
  const float series = 0.254829592F + t * (-0.284496736F + t * (1.421413741F + t * (-1.453152027F + t * 1.061405429F)));
  const float tail = 0.5F * t * series * exp_negative(0.5F * x * x);
  return x * (x < 0 ? tail : 1 - tail);
}

void add_scaled(float factor, const float* values, float* sum, int64_t count) {
  for (int64_t i = 0; i < count; ++i) sum[i] += factor * values[i];
}

class CpuVision final : public VisionOperations {
 public:
  CpuVision(Processor processor, HostSteps& steps, Profile& profile)
      : kernels_(processor.kernels), pool_(processor.pool), steps_(steps), profile_(profile), attention_(processor) {}

  void cut_patches(const Image& picture, int patch_size, const PatchGrid& grid, const PixelScale& scale,
                   Rows& out) override {
    validate_patches(picture, patch_size, grid, out);
    const FloatRows patches = output(out, kActivation, grid.patches(), out.width);
    for_rows("cut_patches", patches, [&](int patch) {
      float* to = patches.row(patch);
      for (int64_t y = 0; y < patch_size; ++y) {
        const int64_t pixel = (y + int64_t{grid.y(patch)} * patch_size) * picture.width + grid.x(patch) * patch_size;
        for (int i = 0; i < 3 * patch_size; ++i) {
          *to++ = (static_cast<float>(picture.rgb[3 * pixel + i]) - scale.mean[i % 3]) / scale.deviation[i % 3];
        }
      }
      std::fill(to, patches.row(patch) + patches.width, 0.0F);
    });
  }

  void add_positions(const PatchGrid& grid, PositionTable kind, int side, const Vector& table,
                     Rows& residual) override {
    const float* rows = CpuVector::values(&table, validate_positions(grid, kind, side, residual), "a position table");
    const FloatRows sums = input(residual, kFloat);
    for_rows("add_positions", sums, [&](int patch) {
      const PositionTaps taps = position_taps(kind, side, grid, patch);
      for (int tap = 0; tap < 4; ++tap) {
        add_scaled(taps.weights[tap], rows + taps.rows[tap] * sums.width, sums.row(patch), sums.width);
      }
    });
  }

  void add_layer_normalize(const Rows* update, Rows& residual, const LayerNorm& norm, Rows& out) override {
    const int count = validate_layer_norm(update, residual, norm, out);
    const float* weight = CpuVector::values(norm.weight, norm.size, "a norm's weight");
    const float* bias = CpuVector::values(norm.bias, norm.size, "a norm's bias");
    const float* ones = ones_for(norm.size);
    const FloatRows sums = input(residual, kFloat);
    const FloatRows added = update != nullptr ? input(*update, kActivation) : FloatRows();
    const FloatRows to = output(out, kActivation, count, out.width);
    const int64_t joined = to.width / sums.width;
    for_rows("layer_normalize", to, [&](int row) {
      for (int64_t i = 0; i < joined; ++i) {
        float* sum = sums.row(row * joined + i);
        if (update != nullptr) add_scaled(1, added.row(row * joined + i), sum, sums.width);
        std::copy_n(sum, sums.width, to.row(row) + i * sums.width);
      }
      for (float* values = to.row(row); values < to.row(row) + to.width; values += norm.size) {
        add_scaled(-kernels_.dot(values, ones, norm.size) / static_cast<float>(norm.size), ones, values, norm.size);
        kernels_.scale(values, inverse_rms(kernels_, values, norm.size, norm.epsilon), weight, values, norm.size);
        add_scaled(1, bias, values, norm.size);
      }
    });
  }

  void gelu(Gelu kind, const Rows& in, Rows& out) override {
    const bool is_gated = validate_gelu(in, out);
    const float* ones = ones_for(out.width);
    const FloatRows from = input(in, kActivation);
    const FloatRows to = output(out, kActivation, from.count, out.width);
    for_rows("gelu", to, [&](int row) {
      const float* ups = is_gated ? from.row(row) + to.width : ones;
      if (kind == Gelu::kTanh) return kernels_.gate({Activation::kGelu}, from.row(row), ups, to.row(row), to.width);
      for (int64_t i = 0; i < to.width; ++i) to.row(row)[i] = exact_gelu(from.row(row)[i]) * ups[i];
    });
  }

  void clamp(const Rows& in, float low, float high, Rows& out, int first_column) override {
    validate_clamp(in, low, high, out, first_column);
    const FloatRows from = input(in, in.kind);
    const FloatRows to = output(out, out.kind, from.count, out.width);
    for_rows("clamp", from, [&](int row) {
      for (int64_t i = 0; i < from.width; ++i) to.row(row)[first_column + i] = std::clamp(from.row(row)[i], low, high);
    });
  }

  void attend(Rows& projected, const PatchGrid& grid, const PatchAttention& attention, Rows& out) override {
    const int64_t values = validate_attention(projected, grid, attention, out);
    const float* rotations = values > 0 ? CpuVector::values(attention.rotations, values, "RoPE's rotations") : nullptr;
    const FloatRows to = output(out, kActivation, grid.patches(), out.width);
    profile_.time([&] { attention_.run(input(projected, kActivation), grid, attention, rotations, to); },
                  [&] {
                    return OperationTime{.name = "attend patches",
                                         .flops = 4.0 * grid.patches() * grid.patches() * out.width};
                  });
  }

  void pool(const Rows& residual, int count, const Vector& scale, const Vector& bias, Rows& pooled) override {
    validate_pool(residual, count, pooled);
    const float* scales = CpuVector::values(&scale, residual.width, "a pool's scale");
    const float* biases = CpuVector::values(&bias, residual.width, "a pool's bias");
    const FloatRows from = input(residual, kFloat);
    const FloatRows to = output(pooled, kFloat, from.count / count, from.width);
    for_rows("pool", to, [&](int row) {
      float* sum = to.row(row);
      std::fill_n(sum, to.width, 0.0F);
      for (int i = 0; i < count; ++i) add_scaled(1, from.row(int64_t{row} * count + i), sum, to.width);
      for (int64_t i = 0; i < to.width; ++i) sum[i] = sum[i] * scales[i] + biases[i];
    });
  }

  void keep_features(const Rows& features) override {
    const FloatRows from = input(features, kFloat);
    std::vector<float>& kept = steps_.result().hidden;
    kept.resize(from.count * from.width);
    for (int64_t row = 0; row < from.count; ++row) std::copy_n(from.row(row), from.width, &kept[row * from.width]);
  }

  void add_embeddings(int part, Rows& residual) override {
    const Step& step = steps_.step();
    validate_added_embeddings(step, part, residual);
    const FloatRows sums = input(residual, kFloat);
    for (int64_t i = 0; i < std::ssize(step.embedded_rows); ++i) {
      add_scaled(1, &step.embeddings[(i * step.embedding_parts + part) * sums.width], sums.row(step.embedded_rows[i]),
                 sums.width);
    }
  }

 private:
  template <class Body>
  void for_rows(const char* name, const FloatRows& rows, const Body& body) {
    const auto one_row = [&](int64_t row, int) { body(static_cast<int>(row)); };
    profile_.time([&] { pool_.for_each(rows.count, row_grain(rows.width), one_row); },
                  [&] { return row_cost(name, rows); });
  }

  const float* ones_for(size_t count) {
    ones_.resize(std::max(ones_.size(), count), 1);
    return ones_.data();
  }

  const Kernels& kernels_;
  ThreadPool& pool_;
  HostSteps& steps_;
  Profile& profile_;
  PatchAttentionRunner attention_;
  std::vector<float> ones_;
};

}  // namespace

std::unique_ptr<VisionOperations> make_vision_operations(Processor processor, HostSteps& steps, Profile& profile) {
  return std::make_unique<CpuVision>(processor, steps, profile);
}

}  // namespace lockstep::cpu
