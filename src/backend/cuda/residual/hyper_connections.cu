// Hyper-connections, which keep four copies of the residual, called streams here as in Operations. For prefill,
// scatter, the FP32 GEMM and gather are separate kernels. For decode, scatter_project and reduce_gather do the same in
// two launches that spread a token over many blocks. Both keep the sums of mixing.cuh and of gemm/fp32.
#include "backend/cuda/gemm/fp32/sums.cuh"
#include "backend/cuda/residual/mixing.cuh"
#include "backend/cuda/runtime/stage_fill.cuh"

namespace lockstep::cuda {
namespace {

__global__ void __launch_bounds__(kResidualThreads) scatter_streams(const __grid_constant__ ScatterArgs args) {
  wait_then_allow_next(args.stamp);
  const int64_t token = blockIdx.x;
  const int column = blockIdx.y * kResidualColumns + 4 * threadIdx.x;
  if (column >= args.width) return;
  float* row = args.streams + token * kStreams * args.width;
  const float4 branch = load_four(args.branch + token * args.width + column);
  float4 results[kStreams] = {branch, branch, branch, branch};
  if (args.mixing != nullptr) {
    const StreamColumns old(row, column, args.width);
#pragma unroll
    for (int to = 0; to < kStreams; ++to) results[to] = scattered(args.mixing + token * kMixingStride, to, branch, old);
  }
#pragma unroll
  for (int to = 0; to < kStreams; ++to) store_floats(row + to * args.width + column, results[to]);
}

// The streams pass through shared memory, because their squares are needed before their sum.
__global__ void __launch_bounds__(kGatherThreads) gather_streams(const __grid_constant__ GatherStreamsArgs args) {
  extern __shared__ __align__(16) float row[];
  __shared__ uint64_t arrived;
  const ResidualTarget& target = args.target;
  const int token = blockIdx.x;
  const int width = target.width;
  float* square_runs = row + kStreams * width;
  float* group_sums = square_runs + kStreams * width / kSquareRun;
  MixingLane mixing(args.mixing);
  if (threadIdx.x == 0) {
    barrier_init(shared_address(&arrived), 1);
    fence_async_proxy();
  }
  __syncthreads();
  wait_then_allow_next(args.stamp);
  if (threadIdx.x < kFillingLanes) {
    const int bytes = 4 * kStreams * width;
    begin_fill(shared_address(&arrived), bytes);
    fill_bytes(shared_address(row), args.streams + int64_t{token} * kStreams * width, bytes, shared_address(&arrived));
    end_fill(shared_address(&arrived));
  }
  const bool has_mixing = args.mixing.base != nullptr;
  const float logit = has_mixing ? args.mixing.rows[int64_t{token} * kMixingStride + mixing.entry] : 0.0F;
  barrier_wait(shared_address(&arrived), 0);
#pragma unroll 4
  for (int column = 4 * threadIdx.x; column < kStreams * width; column += 4 * kGatherThreads) {
    store_square_run(load_four(row + column), column, square_runs);
  }
  __syncthreads();
  mixing.set_logit(logit, streams_inverse_rms(square_runs, width, args.mixing.norm_epsilon));
  if (threadIdx.x >= kResidualThreads) {
    if (has_mixing) mixing.store(token);
    return;
  }
  float reads[kStreams];
  mixing.get_reads(reads);
  for (int column = 4 * threadIdx.x; warp_has_columns(column, width); column += kResidualColumns) {
    store_residual(target, token, column, StreamColumns(row, column, width).add_to({}, reads),
                   load_within(target.norm.weight, column, width), group_sums);
  }
  store_scale(target, token, group_sums);
}

constexpr int kPartThreads = kFloatPartColumns / 4;
static_assert(kFusedBlockTokens * kPartThreads == kResidualThreads);

// A block makes one split-K part of the new streams, and multiplies it by weights that it already holds.
__global__ void __launch_bounds__(kResidualThreads, 2) scatter_project(const __grid_constant__ FusedGatherArgs args) {
  __shared__ __align__(16) float k_part[kFusedBlockTokens][kFloatPartColumns];
  allow_next_kernel();
  const ScatterArgs& scatter = args.scatter;
  const int inputs = kStreams * scatter.width;
  const int output = threadIdx.x / kFloatLanes;
  const int lane_column = threadIdx.x % kFloatLanes * 4;
  const LaneColumns weights(args.weights + output * inputs + blockIdx.x * kFloatPartColumns + lane_column,
                            output < kMixingWidth ? kFloatPartColumns : 0);
  const int first_token = blockIdx.y * kFusedBlockTokens;
  const int token = first_token + threadIdx.x / kPartThreads;
  const int input = blockIdx.x * kFloatPartColumns + threadIdx.x % kPartThreads * 4;
  const int to = input / scatter.width;
  const int column = input - to * scatter.width;
  wait_for_previous_kernel(args.stamp);
  if (token < scatter.tokens) {
    float4 x = load_four(scatter.branch + token * scatter.width + column);
    if (scatter.mixing != nullptr) {
      const StreamColumns old(scatter.streams + token * inputs, column, scatter.width);
      x = scattered(scatter.mixing + token * kMixingStride, to, x, old);
    }
    reinterpret_cast<float4*>(k_part)[threadIdx.x] = x;
    store_floats(args.new_streams + token * inputs + input, x);
    store_square_run(x, input, args.square_runs + token * (inputs / kSquareRun));
  }
  __syncthreads();
  if (output >= kMixingWidth) return;
#pragma unroll 1
  for (int i = 0; i < min(kFusedBlockTokens, scatter.tokens - first_token); ++i) {
    const float sum = part_sum(weights, LaneColumns(&k_part[i][lane_column], kFloatPartColumns));
    if (lane_column == 0) args.part_sums[((first_token + i) * gridDim.x + blockIdx.x) * kMixingWidth + output] = sum;
  }
}

// Every block reduces the logits for itself. Only block 0 runs Sinkhorn, so the others write the residual meanwhile.
__global__ void __launch_bounds__(kResidualThreads, 4) reduce_gather(const __grid_constant__ FusedGatherArgs args) {
  __shared__ float span_sums[kFloatGemvSpans * kMixingWidth];
  __shared__ float streams_scale;
  allow_next_kernel();
  const ResidualTarget& target = args.target;
  const int token = blockIdx.x;
  const int width = target.width;
  const int inputs = kStreams * width;
  const int k_parts = inputs / kFloatPartColumns;
  const int first_part = threadIdx.x / kMixingWidth * kSpanParts;
  const float* sums = args.part_sums + (token * k_parts + first_part) * kMixingWidth + threadIdx.x % kMixingWidth;
  const int column = blockIdx.y == 0 ? width : (blockIdx.y - 1) * kResidualColumns + 4 * threadIdx.x;
  const float4 norm_weight = load_within(target.norm.weight, column, width);
  MixingLane mixing(args.mixing);
  wait_for_previous_kernel(args.stamp);
  const StreamColumns streams(args.new_streams + token * inputs, column, width);
  if (threadIdx.x < kFloatGemvSpans * kMixingWidth) {
    span_sums[threadIdx.x] = span_sum(sums, kMixingWidth, k_parts - first_part);
  } else if (threadIdx.x >= kResidualThreads - 32) {
    const float* runs = args.square_runs + token * (inputs / kSquareRun);
    const float scale = streams_inverse_rms(runs, width, args.mixing.norm_epsilon);
    if (threadIdx.x % 32 == 0) streams_scale = scale;
  }
  __syncthreads();
  float logit = 0;
#pragma unroll
  for (int span = 0; span < kFloatGemvSpans; ++span) logit += span_sums[span * kMixingWidth + mixing.entry];
  mixing.set_logit(logit, streams_scale);
  if (blockIdx.y == 0) {
    if (threadIdx.x < 32) mixing.store(token);
    return;
  }
  float reads[kStreams];
  mixing.get_reads(reads);
  store_residual(target, token, column, streams.add_to({}, reads), norm_weight, group_sums_of(target, token, nullptr));
  if (column >= width) return;
#pragma unroll
  for (int i = 0; i < kStreams; ++i) {
    store_floats(args.scatter.streams + token * inputs + i * width + column, streams.streams[i]);
  }
}

}  // namespace

Kernel<ScatterArgs> scatter_streams_kernel() { return scatter_streams; }
Kernel<GatherStreamsArgs> gather_streams_kernel() { return gather_streams; }
Kernel<FusedGatherArgs> scatter_project_kernel() { return scatter_project; }
Kernel<FusedGatherArgs> reduce_gather_kernel() { return reduce_gather; }

}  // namespace lockstep::cuda
