#include "backend/cuda/gemm/block_diagonal/block_diagonal.h"

#include <algorithm>
#include <vector>

#include "backend/common/validation.h"
#include "backend/cuda/gemm/block_diagonal/arguments.h"
#include "backend/cuda/operations.h"
#include "base/parallel.h"
#include "formats/scalars.h"

namespace lockstep::cuda {
namespace {

constexpr int kUnitColumns = 8;
constexpr int kStaticSharedBytes = 128;

int64_t weight_count(const GroupShape& shape) { return int64_t{shape.groups} * shape.outputs * shape.inputs; }

void pack_strip(const float* rows, int inputs, Bf16* to) {
  for (int column = 0; column < inputs; column += kGroupStepColumns) {
    for (int tile = 0; tile < kStripTiles; ++tile) {
      for (int lane = 0; lane < 32; ++lane) {
        const float* unit = rows + strip_output(tile, lane) * inputs + column + step_column(lane);
        to = std::transform(unit, unit + kUnitColumns, to, float_to_bf16);
      }
    }
  }
}

int strip_bytes(const GroupShape& shape) { return 2 * kStripOutputs * shape.inputs; }

Label label_of(const GroupShape& shape, int tokens, const char* kernel) {
  const auto weights = static_cast<double>(weight_count(shape));
  return {fmt::format("groups {}x{}x{} {}", shape.groups, shape.outputs, shape.inputs, kernel),
          2 * weights + 2.0 * tokens * shape.groups * (shape.inputs + shape.outputs), 2 * weights * tokens};
}

void launch(Gpu& gpu, const GroupShape& shape, const GroupedArgs& args) {
  const int strips = shape.groups * shape.outputs / kStripOutputs;
  if (args.tokens <= kGroupGemvTokens) {
    const int bytes = kGroupGemvStrips * strip_bytes(shape) + 2 * args.tokens * (shape.inputs + kGroupRowPadding);
    return gpu.launch(block_diagonal_gemv_kernel(), {strips / kGroupGemvStrips, 1, 32 * kGroupGemvStrips, bytes}, args,
                      label_of(shape, args.tokens, "gemv"));
  }
  const GpuFeatures& features = gpu.features();
  const bool takes_four =
      shape.outputs % (4 * kStripOutputs) == 0 && 4 * strip_bytes(shape) + kStaticSharedBytes <= features.shared_bytes;
  const int block_strips = takes_four ? 4 : 2;
  const int blocks = strips / block_strips;
  const int token_blocks = std::clamp(features.sms / blocks, 1, ceil_div(args.tokens, kGroupWarpTokens));
  gpu.launch(block_diagonal_gemm_kernel(block_strips),
             {blocks, token_blocks, 32 * kGroupWarps, block_strips * strip_bytes(shape)}, args,
             label_of(shape, args.tokens, "gemm"));
}

}  // namespace

void check_shape(const GroupShape& shape) {
  if (shape.outputs % kTileCols != 0 || shape.inputs % kTileCols != 0 || shape.inputs > kMaxGroupInputs) {
    fail("the CUDA back end needs groups whose sizes are multiples of {}, with at most {} inputs, not {} of {} by {}",
         kTileCols, kMaxGroupInputs, shape.groups, shape.outputs, shape.inputs);
  }
  for (const int column : {shape.first_input, shape.input_stride}) {
    if (column % kUnitColumns != 0) {
      fail("the CUDA back end needs groups that start at multiples of {} columns, not {}", kUnitColumns, column);
    }
  }
}

DeviceGroups::DeviceGroups(Gpu& gpu, const GroupShape& shape, std::span<const float> values)
    : shape(shape), dependency_(gpu) {
  validate(shape);
  check_shape(shape);
  weights = Buffer::on_device(2 * weight_count(shape));
  refill(gpu, values);
}

int64_t DeviceGroups::bytes_for(const GroupShape& shape) {
  check_shape(shape);
  return allocated_bytes(2 * weight_count(shape));
}

void DeviceGroups::refill(Gpu& gpu, std::span<const float> values) const {
  validate_weights(shape, values);
  std::vector<Bf16> packed(values.size());
  const int64_t strip_weights = int64_t{kStripOutputs} * shape.inputs;
  parallel_for(std::ssize(values) / strip_weights, [&](int64_t strip) {
    pack_strip(&values[strip * strip_weights], shape.inputs, &packed[strip * strip_weights]);
  });
  gpu.copy(weights.as(), packed.data(), weights.bytes());
}

void CudaOperations::project_groups(const Rows& in, const GroupedMatrix& matrix, Rows& out) {
  const auto& groups = static_cast<const DeviceGroups&>(matrix);
  const GroupShape& shape = groups.shape;
  const int needed = shape.first_input + (shape.groups - 1) * shape.input_stride + shape.inputs;
  if (needed > in.width) fail("a grouped GEMM reads {} values of rows of {}", needed, in.width);
  require_distinct(in, out);
  const GroupedArgs args{.weights = groups.weights.as<Bf16>(),
                         .in = device_rows(in).activations() + shape.first_input,
                         .in_stride = device_rows(in).stride(),
                         .group_stride = shape.input_stride,
                         .inputs = shape.inputs,
                         .group_outputs = shape.outputs,
                         .out = device_rows(out).activations(),
                         .out_stride = device_rows(out).stride(),
                         .tokens = in.count};
  runner_.will_write(out, in.count, shape.groups * shape.outputs);
  if (in.count > 0) launch(gpu_, shape, args);
}

}  // namespace lockstep::cuda
