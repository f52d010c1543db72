#include "backend/cuda/gemm/fp32/fp32_gemm.h"

#include <algorithm>

namespace lockstep::cuda {
namespace {

int segments_of(const FloatProductArgs& args) { return ceil_div(args.inputs, kFloatSegmentColumns); }

Label label_of(const FloatProductArgs& args, const char* kernel) {
  return {fmt::format("FP32 {}x{} {}", args.outputs, args.inputs, kernel),
          4.0 * args.inputs * (args.outputs + args.tokens), 2.0 * args.inputs * args.outputs * args.tokens};
}

void launch_few(Gpu& gpu, const FloatProductArgs& args) {
  const int token_blocks = std::min(ceil_div(args.tokens, 2), ceil_div(gpu.machine().sms, args.outputs));
  const int threads = std::max(segments_of(args) * kFloatLanes, args.tokens * kFewFloatSpans);
  gpu.launch(few_floats_kernel(), {args.outputs, token_blocks, round_up(threads, 32)}, args, label_of(args, "few"));
}

}  // namespace

FloatProductArgs prepare_float_product(Gpu& gpu, StepRunner& runner, const DeviceRows& in, const Vector& matrix,
                                       DeviceRows& out) {
  if (in.width % kFloatStageColumns != 0) {
    fail("the CUDA back end needs FP32 products whose width is a multiple of {}, not {}", kFloatStageColumns, in.width);
  }
  if (&in == &out) fail("a product cannot write the rows that it reads");
  FloatProductArgs args{.in = in.floats(),
                        .weights = values_of(&matrix, int64_t{out.width} * in.width),
                        .out = out.floats(),
                        .tokens = in.count,
                        .inputs = in.width,
                        .outputs = out.width,
                        .out_stride = out.stride(),
                        .partials = gpu.partials()};
  // Whole spans leave fewer sums to fold, but fill the card only when there are many tiles.
  const int spans = ceil_div(segments_of(args), kSpanSegments);
  const int tiles = ceil_div(args.tokens, kFloatTileTokens) * ceil_div(args.outputs, kFloatTileOutputs);
  args.plane_segments = 4 * tiles * spans >= 3 * gpu.machine().sms ? kSpanSegments : 1;
  args.planes = ceil_div(segments_of(args), args.plane_segments);
  if (int64_t{4} * args.tokens * args.planes * args.outputs > Gpu::kPartialBytes) {
    fail("the CUDA back end cannot take {} rows of {} to {} in FP32; use smaller steps", in.count, in.width, out.width);
  }
  runner.will_write(out, in.count, out.width);
  return args;
}

void launch_float_product(Gpu& gpu, const FloatProductArgs& args) {
  if (args.tokens <= kFewFloatTokens && segments_of(args) <= kFewFloatSegments) return launch_few(gpu, args);
  gpu.launch(float_tiles_kernel(), ceil_div(args.tokens, kFloatTileTokens),
             args.planes * ceil_div(args.outputs, kFloatTileOutputs), args, label_of(args, "tiles"));
  gpu.launch(fold_floats_kernel(), {ceil_div(args.tokens * args.outputs, kFoldFloatsThreads), 1, kFoldFloatsThreads},
             args, {"FP32 fold"});
}

}  // namespace lockstep::cuda
