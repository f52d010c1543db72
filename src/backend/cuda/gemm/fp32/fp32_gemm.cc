#include "backend/cuda/gemm/fp32/fp32_gemm.h"

#include <algorithm>

namespace lockstep::cuda {
namespace {

int k_parts_of(const Fp32GemmArgs& args) { return ceil_div(args.inputs, kFloatPartColumns); }

Label label_of(const Fp32GemmArgs& args, const char* kernel) {
  return {fmt::format("FP32 {}x{} {}", args.outputs, args.inputs, kernel),
          4.0 * args.inputs * (args.outputs + args.tokens), 2.0 * args.inputs * args.outputs * args.tokens};
}

void launch_gemv(Gpu& gpu, const Fp32GemmArgs& args) {
  const int token_blocks = std::min(ceil_div(args.tokens, 2), ceil_div(gpu.features().sms, args.outputs));
  const int threads = std::max(k_parts_of(args) * kFloatLanes, args.tokens * kFloatGemvSpans);
  gpu.launch(fp32_gemv_kernel(), {args.outputs, token_blocks, round_up(threads, 32)}, args, label_of(args, "few"));
}

}  // namespace

Fp32GemmArgs prepare_fp32_gemm(Gpu& gpu, StepRunner& runner, const DeviceRows& in, const Vector& matrix,
                               DeviceRows& out) {
  if (in.width % kFloatStageColumns != 0) {
    fail("the CUDA back end needs FP32 products whose width is a multiple of {}, not {}", kFloatStageColumns, in.width);
  }
  if (&in == &out) fail("a product cannot write the rows that it reads");
  Fp32GemmArgs args{.in = in.floats(),
                    .weights = values_of(&matrix, int64_t{out.width} * in.width),
                    .out = out.floats(),
                    .tokens = in.count,
                    .inputs = in.width,
                    .outputs = out.width,
                    .out_stride = out.stride(),
                    .partials = gpu.partials()};
  // Whole spans leave fewer sums to fold, but fill the card only when there are many tiles.
  const int spans = ceil_div(k_parts_of(args), kSpanParts);
  const int tiles = ceil_div(args.tokens, kFloatTileTokens) * ceil_div(args.outputs, kFloatTileOutputs);
  args.plane_parts = 4 * tiles * spans >= 3 * gpu.features().sms ? kSpanParts : 1;
  args.planes = ceil_div(k_parts_of(args), args.plane_parts);
  if (int64_t{4} * args.tokens * args.planes * args.outputs > Gpu::kPartialBytes) {
    fail("the CUDA back end cannot take {} rows of {} to {} in FP32; use smaller steps", in.count, in.width, out.width);
  }
  runner.will_write(out, in.count, out.width);
  return args;
}

void launch_fp32_gemm(Gpu& gpu, const Fp32GemmArgs& args) {
  if (args.tokens <= kFloatGemvTokens && k_parts_of(args) <= kFloatGemvParts) return launch_gemv(gpu, args);
  gpu.launch(fp32_gemm_kernel(), ceil_div(args.tokens, kFloatTileTokens),
             args.planes * ceil_div(args.outputs, kFloatTileOutputs), args, label_of(args, "tiles"));
  gpu.launch(fp32_reduce_kernel(), {ceil_div(args.tokens * args.outputs, kFp32ReduceThreads), 1, kFp32ReduceThreads},
             args, {"FP32 fold"});
}

}  // namespace lockstep::cuda
