#include "backend/cuda/vision/vision.h"

#include <algorithm>
#include <type_traits>

#include "backend/common/vision_validation.h"
#include "backend/cuda/vision/arguments.h"

namespace lockstep::cuda {
namespace {

void require_unpadded(const Rows& rows) {
  if (rows.width % kTileCols != 0) {
    fail("the CUDA back end needs a vision tower whose widths are multiples of {}, not {}", kTileCols, rows.width);
  }
}

class CudaVision final : public VisionOperations {
 public:
  CudaVision(Gpu& gpu, StepRunner& runner) : gpu_(gpu), runner_(runner) {}

  // The pixels wait in the buffer of partial sums, which nothing else uses between two operations.
  void cut_patches(const Image& picture, int patch_size, const PatchGrid& grid, const PixelScale& scale,
                   Rows& out) override {
    validate_patches(picture, patch_size, grid, out);
    require_unpadded(out);
    if (std::ssize(picture.rgb) > kPartialsBytes) fail("a picture of {} bytes is too large", picture.rgb.size());
    PatchArgs args{.rows = grid.patches(),
                   .pixels = reinterpret_cast<const uint8_t*>(gpu_.partials()),
                   .picture_width = picture.width,
                   .patch_size = patch_size,
                   .grid = grid,
                   .out = device_rows(out).activations(),
                   .width = out.width};
    std::ranges::copy(scale.mean, args.mean);
    std::ranges::copy(scale.deviation, args.deviation);
    runner_.will_write(out, grid.patches(), out.width);
    gpu_.release_held();
    gpu_.copy(gpu_.partials(), picture.rgb.data(), std::ssize(picture.rgb));
    gpu_.serialize_next_launch();
    launch_rows(cut_patches_kernel(), args, "cut patches", 3);
  }

  void add_positions(const PatchGrid& grid, PositionTable kind, int side, const Vector& table,
                     Rows& residual) override {
    const float* rows = values_of(&table, validate_positions(grid, kind, side, residual));
    require_unpadded(residual);
    launch_rows(add_positions_kernel(),
                {nullptr, grid.patches(), grid, kind, side, rows, device_rows(residual).floats(), residual.width},
                "add positions", 8);
  }

  void add_layer_normalize(const Rows* update, Rows& residual, const LayerNorm& norm, Rows& out) override {
    const int count = validate_layer_norm(update, residual, norm, out);
    require_unpadded(residual);
    const LayerNormArgs args{.rows = count * (out.width / norm.size),
                             .update = update != nullptr ? device_rows(*update).activations() : nullptr,
                             .residual = device_rows(residual).floats(),
                             .width = norm.size,
                             .norm = norm_args({norm.weight, norm.epsilon}, norm.size),
                             .bias = values_of(norm.bias, norm.size),
                             .out = device_rows(out).activations()};
    runner_.will_write(out, count, out.width);
    launch_rows(layer_norm_kernel(norm.size), args, "layer norm", update != nullptr ? 12 : 6);
  }

  void gelu(Gelu kind, const Rows& in, Rows& out) override {
    const bool is_gated = validate_gelu(in, out);
    require_unpadded(out);
    runner_.will_write(out, in.count, out.width);
    launch_rows(gelu_kernel(),
                {nullptr, in.count, kind, gate_curve({Activation::kGelu}), device_rows(in).activations(), in.width,
                 device_rows(out).activations(), out.width},
                "gelu", is_gated ? 6 : 4);
  }

  void clamp(const Rows& in, float low, float high, Rows& out, int first_column) override {
    validate_clamp(in, low, high, out, first_column);
    require_unpadded(in);
    if (first_column % kTileCols != 0) fail("the CUDA back end cannot write rows from column {}", first_column);
    const DeviceRows& from = device_rows(in);
    const DeviceRows& to = device_rows(out);
    const ClampArgs args{.rows = in.count,
                         .in = in.kind == RowsKind::kFloat ? nullptr : from.gemm_input(),
                         .float_in = in.kind == RowsKind::kFloat ? from.floats() : nullptr,
                         .scales = from.token_scales,
                         .width = in.width,
                         .low = low,
                         .high = high,
                         .out = out.kind == RowsKind::kFloat ? nullptr : to.activations() + first_column,
                         .float_out = out.kind == RowsKind::kFloat ? to.floats() + first_column : nullptr,
                         .out_stride = to.stride()};
    runner_.will_write(out, in.count, out.width);
    launch_rows(clamp_kernel(), args, "clamp", 4);
  }

  void attend(Rows& projected, const PatchGrid& grid, const PatchAttention& attention, Rows& out) override {
    const PatchAttentionShape& shape = attention.shape;
    const int64_t rotations = validate_attention(projected, grid, attention, out);
    check_patch_head_size(shape.head_size);
    require_unpadded(out);
    PatchAttentionArgs args{.shape = shape,
                            .grid = grid,
                            .rotations = rotations > 0 ? values_of(attention.rotations, rotations) : nullptr,
                            .projected = device_rows(projected).activations(),
                            .out = device_rows(out).activations()};
    const bool has_norms = attention.norms[0].weight != nullptr;
    for (int part = 0; has_norms && part < 3; ++part)
      args.norms[part] = norm_args(attention.norms[part], shape.head_size);
    const int patches = grid.patches();
    runner_.will_write(out, patches, out.width);
    if (has_norms || rotations > 0) {
      const int values = (has_norms ? 3 : 2) * out.width;
      gpu_.launch(patch_inputs_kernel(), {patches, 1, 192, 4 * values}, args, {"patch inputs", 4.0 * patches * values});
    }
    gpu_.launch(patch_attention_kernel(shape.head_size), ceil_div(patches, kPatchTileRows), shape.heads, args,
                {"patch attention", 0, 4.0 * patches * patches * out.width});
  }

  void pool(const Rows& residual, int count, const Vector& scale, const Vector& bias, Rows& pooled) override {
    validate_pool(residual, count, pooled);
    require_unpadded(residual);
    const PoolArgs args{.rows = residual.count / count,
                        .residual = device_rows(residual).floats(),
                        .count = count,
                        .scale = values_of(&scale, residual.width),
                        .bias = values_of(&bias, residual.width),
                        .out = device_rows(pooled).floats(),
                        .width = residual.width};
    runner_.will_write(pooled, args.rows, args.width);
    launch_rows(pool_kernel(), args, "pool", 4 * (count + 1));
  }

  void keep_features(const Rows& features) override {
    require_unpadded(features);
    const int64_t values = int64_t{features.count} * features.width;
    const CopyArgs args{.from = device_rows(features).floats(), .to = runner_.kept_hidden(values), .units = values / 4};
    gpu_.launch(copy_kernel(), {256}, args, {"keep features", 4.0 * static_cast<double>(values)});
  }

  void add_embeddings(int part, Rows& residual) override {
    runner_.require([this, part, &residual] { validate_added_embeddings(runner_.step(), part, residual); });
    require_unpadded(residual);
    const Section rows = runner_.descriptor().embedded_rows;
    if (rows.count == 0) return;
    launch_rows(
        add_embeddings_kernel(),
        {nullptr, rows.count, runner_.on_device<int32_t>(rows), runner_.embeddings() + int64_t{part} * residual.width,
         runner_.step().embedding_parts * residual.width, device_rows(residual).floats(), residual.width},
        "add embeddings", 12);
  }

 private:
  // `bytes` are moved for each value of a row.
  template <class Args>
  void launch_rows(Kernel<Args> kernel, const std::type_identity_t<Args>& args, const char* name, int bytes) {
    gpu_.launch(kernel, {ceil_div(args.rows, kVisionRowWarps), 1, 32 * kVisionRowWarps}, args,
                {name, 1.0 * bytes * args.rows * args.width});
  }

  Gpu& gpu_;
  StepRunner& runner_;
};

}  // namespace

void check_patch_head_size(int size) {
  if (size % 8 != 0 || size > kMostPatchHeadSize) {
    fail("the CUDA back end runs a vision tower's heads of multiples of 8 values up to {}, not {}", kMostPatchHeadSize,
         size);
  }
}

std::unique_ptr<VisionOperations> make_vision_operations(Gpu& gpu, StepRunner& runner) {
  return std::make_unique<CudaVision>(gpu, runner);
}

}  // namespace lockstep::cuda
