// The FP32 GEMM, in the order of arguments.h. The GEMV gives a block one output and all of its split-K parts. The GEMM
// gives a block 64 tokens by 24 outputs of one part or span, and a second kernel adds those planes.
#include "backend/cuda/gemm/fp32/sums.cuh"

namespace lockstep::cuda {
namespace {

// No block needs another's sums, and the weights are in registers before the inputs are ready.
__global__ void __launch_bounds__(kFloatGemvParts* kFloatLanes, 1)
    fp32_gemv(const __grid_constant__ Fp32GemmArgs args) {
  __shared__ float sums[kFloatGemvTokens][kFloatGemvParts];
  allow_next_kernel();
  const int k_part = threadIdx.x / kFloatLanes;
  const int column = k_part * kFloatPartColumns + 4 * (threadIdx.x % kFloatLanes);
  const int left = args.inputs - column;
  const LaneColumns weights(args.weights + int64_t{blockIdx.x} * args.inputs + column, left);
  wait_for_previous_kernel(args.stamp);
  for (int token = 2 * blockIdx.y; token < args.tokens; token += 2 * gridDim.y) {
    const float* row = args.in + token * args.inputs + column;
    const LaneColumns first(row, left);
    const LaneColumns second(row + args.inputs, token + 1 < args.tokens ? left : 0);
    const float2 pair = {part_sum(weights, first), part_sum(weights, second)};
    if (threadIdx.x % kFloatLanes < 2) sums[token + threadIdx.x % 2][k_part] = threadIdx.x % 2 == 0 ? pair.x : pair.y;
  }
  const int token = threadIdx.x / kFloatGemvSpans;
  const int first_part = threadIdx.x % kFloatGemvSpans * kSpanParts;
  const bool is_mine = token < args.tokens && token / 2 % gridDim.y == blockIdx.y;
  const int k_parts = is_mine ? ceil_div(args.inputs, kFloatPartColumns) : 0;
  __syncthreads();
  const float span = span_sum(&sums[token % kFloatGemvTokens][first_part], 1, k_parts - first_part);
  float total = 0;
#pragma unroll
  for (int i = 0; i < kFloatGemvSpans; ++i) total += __shfl_sync(kFullWarp, span, i, kFloatGemvSpans);
  if (is_mine && first_part == 0) args.out[token * args.out_stride + blockIdx.x] = total;
}

constexpr int kTileThreads = 128;
constexpr int kThreadTokens = 4;
constexpr int kLaneOutputs = kFloatTileOutputs / kFloatLanes;
constexpr int kStages = 4;
constexpr int kPartStages = kFloatPartColumns / kFloatStageColumns;

struct Stage {
  float inputs[kFloatTileTokens][kFloatStageColumns + 8];  // padded, so that four tokens lie in different banks
  float weights[kFloatTileOutputs][kFloatStageColumns];
};

// Rows past the last repeat it; their sums are dropped.
template <int kRows, int kStride>
__device__ void request_rows(float (&to)[kRows][kStride], const float* from, int first_row, int rows, int width) {
  constexpr int kRowThreads = kFloatStageColumns / 4;
  const int column = threadIdx.x % kRowThreads * 4;
#pragma unroll
  for (int base = 0; base < kRows; base += kTileThreads / kRowThreads) {
    const int row = base + threadIdx.x / kRowThreads;
    async_copy(shared_address(&to[row][column]), from + int64_t{min(first_row + row, rows - 1)} * width + column);
  }
}

// One of a part's eight lanes, for four tokens and all 24 outputs. Lane l keeps output i at index i ^ l, so that each
// pairwise exchange adds the half that it keeps to the half that its partner drops: 21 shuffles in place of 72.
class TileLane {
 public:
  __device__ void multiply(const Stage& stage) {
#pragma unroll
    for (int step = 0; step < kFloatStageColumns; step += kLaneStride) {
      float4 x[kThreadTokens];
#pragma unroll
      for (int t = 0; t < kThreadTokens; ++t) x[t] = load_four(&stage.inputs[token(t)][step + 4 * lane_]);
#pragma unroll
      for (int i = 0; i < kFloatTileOutputs; ++i) {
        const int row = i / kFloatLanes * kFloatLanes + (i % kFloatLanes ^ lane_);
        const float4 weights = load_four(&stage.weights[row][step + 4 * lane_]);
#pragma unroll
        for (int t = 0; t < kThreadTokens; ++t) sums_[t][i] = add_products(sums_[t][i], weights, x[t]);
      }
    }
  }

  __device__ void end_part() {
#pragma unroll
    for (int t = 0; t < kThreadTokens; ++t) {
      add_lanes<1>(sums_[t]);
      add_lanes<2>(sums_[t]);
      add_lanes<4>(sums_[t]);
#pragma unroll
      for (int i = 0; i < kLaneOutputs; ++i) span_[t][i] += sums_[t][i * kFloatLanes];
#pragma unroll
      for (float& sum : sums_[t]) sum = 0;
    }
  }

  __device__ void store(const Fp32GemmArgs& args, int first_token, int first_output, int plane) const {
#pragma unroll
    for (int t = 0; t < kThreadTokens; ++t) {
      float* row = args.partials + (int64_t{first_token + token(t)} * args.planes + plane) * args.outputs;
#pragma unroll
      for (int i = 0; i < kLaneOutputs; ++i) {
        const int output = first_output + i * kFloatLanes + lane_;
        if (first_token + token(t) < args.tokens && output < args.outputs) row[output] = span_[t][i];
      }
    }
  }

 private:
  __device__ static int token(int t) { return threadIdx.x / 32 * 16 + 4 * t + threadIdx.x % 4; }

  template <int kBit>
  __device__ static void add_lanes(float (&sums)[kFloatTileOutputs]) {
#pragma unroll
    for (int i = 0; i < kFloatTileOutputs; i += 2 * kBit)
      sums[i] += __shfl_xor_sync(kFullWarp, sums[i + kBit], 4 * kBit);
  }

  const int lane_ = threadIdx.x % 32 / 4;
  float sums_[kThreadTokens][kFloatTileOutputs] = {};
  float span_[kThreadTokens][kLaneOutputs] = {};
};

__global__ void __launch_bounds__(kTileThreads, 2) fp32_gemm(const __grid_constant__ Fp32GemmArgs args) {
  extern __shared__ __align__(16) uint8_t shared[];
  auto* ring = reinterpret_cast<Stage*>(shared);
  const int plane = blockIdx.y % args.planes;
  const int first_output = blockIdx.y / args.planes * kFloatTileOutputs;
  const int first_token = blockIdx.x * kFloatTileTokens;
  const int first_column = plane * args.plane_parts * kFloatPartColumns;
  const int stages = min(args.plane_parts * kPartStages, (args.inputs - first_column) / kFloatStageColumns);
  const auto request = [&](int stage) {
    const int column = first_column + stage * kFloatStageColumns;
    if (stage < stages) {
      request_rows(ring[stage % kStages].inputs, args.in + column, first_token, args.tokens, args.inputs);
      request_rows(ring[stage % kStages].weights, args.weights + column, first_output, args.outputs, args.inputs);
    }
    commit_async_copies();
  };
  wait_then_allow_next(args.stamp);
#pragma unroll 1
  for (int stage = 0; stage < kStages - 1; ++stage) request(stage);
  TileLane lane;
#pragma unroll 1
  for (int stage = 0; stage < stages; ++stage) {
    wait_for_async_copies<kStages - 2>();
    __syncthreads();
    request(stage + kStages - 1);
    lane.multiply(ring[stage % kStages]);
    if ((stage + 1) % kPartStages == 0 || stage + 1 == stages) lane.end_part();
  }
  lane.store(args, first_token, first_output, plane);
}

__global__ void __launch_bounds__(kFp32ReduceThreads, 8) fp32_reduce(const __grid_constant__ Fp32GemmArgs args) {
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  const int token = index / args.outputs;
  const int output = index % args.outputs;
  const float* sums = args.partials + int64_t{token} * args.planes * args.outputs + output;
  wait_then_allow_next(args.stamp);
  if (token >= args.tokens) return;
  const int span_planes = kSpanParts / args.plane_parts;
  float total = 0;
#pragma unroll 1
  for (int first = 0; first < args.planes; first += kFloatGemvSpans * span_planes) {
    // Without a branch between spans, their loads are in flight together.
#pragma unroll
    for (int span = 0; span < kFloatGemvSpans; ++span) {
      const int plane = first + span * span_planes;
      total += span_sum(sums + plane * args.outputs, args.outputs, min(span_planes, args.planes - plane));
    }
  }
  args.out[int64_t{token} * args.out_stride + output] = total;
}

}  // namespace

Kernel<Fp32GemmArgs> fp32_gemv_kernel() { return fp32_gemv; }
KernelShape<Fp32GemmArgs> fp32_gemm_kernel() { return {fp32_gemm, kTileThreads, kStages * sizeof(Stage)}; }
Kernel<Fp32GemmArgs> fp32_reduce_kernel() { return fp32_reduce; }

}  // namespace lockstep::cuda
