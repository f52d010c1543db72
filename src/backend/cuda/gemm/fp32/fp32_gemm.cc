#include <algorithm>

#include "backend/common/validation.h"
#include "backend/cuda/operations.h"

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
  gpu.launch(fp32_gemv_kernel(), {args.outputs, token_blocks, round_up(threads, 32)}, args, label_of(args, "gemv"));
}

}  // namespace

void CudaOperations::project_floats(const Rows& in, const Vector& matrix, Rows& out) {
  if (in.width % kFloatStageColumns != 0) {
    fail("the CUDA back end needs FP32 GEMMs whose width is a multiple of {}, not {}", kFloatStageColumns, in.width);
  }
  require_distinct(in, out);
  Fp32GemmArgs args{.in = device_rows(in).floats(),
                    .weights = values_of(&matrix, int64_t{out.width} * in.width),
                    .out = device_rows(out).floats(),
                    .tokens = in.count,
                    .inputs = in.width,
                    .outputs = out.width,
                    .out_stride = device_rows(out).stride(),
                    .partials = gpu_.partials()};
  // A block that sums a whole span leaves less to reduce, but fills the card only when there are many tiles.
  const int spans = ceil_div(k_parts_of(args), kSpanParts);
  const int tiles = ceil_div(args.tokens, kFloatTileTokens) * ceil_div(args.outputs, kFloatTileOutputs);
  args.plane_parts = 4 * tiles * spans >= 3 * gpu_.features().sms ? kSpanParts : 1;
  args.planes = ceil_div(k_parts_of(args), args.plane_parts);
  if (int64_t{4} * args.tokens * args.planes * args.outputs > kPartialsBytes) {
    fail("the CUDA back end cannot take {} rows of {} to {} in FP32; use smaller steps", in.count, in.width, out.width);
  }
  runner_.will_write(out, in.count, out.width);
  if (!hold_for_gather(args)) launch_fp32_gemm(gpu_, args);
}

void launch_fp32_gemm(Gpu& gpu, const Fp32GemmArgs& args) {
  if (args.tokens <= kFloatGemvTokens && k_parts_of(args) <= kFloatGemvParts) return launch_gemv(gpu, args);
  gpu.launch(fp32_gemm_kernel(), ceil_div(args.tokens, kFloatTileTokens),
             args.planes * ceil_div(args.outputs, kFloatTileOutputs), args, label_of(args, "gemm"));
  gpu.launch(fp32_reduce_kernel(), {ceil_div(args.tokens * args.outputs, kFp32ReduceThreads), 1, kFp32ReduceThreads},
             args, {"FP32 reduce"});
}

}  // namespace lockstep::cuda
