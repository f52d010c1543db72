// Block-diagonal GEMMs, in the layout and order of arguments.h. A block's few strips of weights are loaded whole into
// shared memory before the inputs are ready. The GEMV stages up to 16 tokens there too; the GEMM loads its tokens
// straight into registers, one chunk ahead.
#include "backend/cuda/gemm/block_diagonal/arguments.h"
#include "backend/cuda/runtime/arithmetic.cuh"
#include "backend/cuda/runtime/stage_fill.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kTileTokens = 16;
constexpr int kStepUnits = kStripTiles * 32;

// A lane's eight columns of a step, for two tokens that are 8 apart.
struct StepInputs {
  uint4 top;
  uint4 bottom;
};

// Sixteen tokens by one strip.
struct StripSums {
  __device__ void add(int tile, const StepInputs& x, uint4 weights) {
    mma_bf16(sums[tile], {x.top.x, x.bottom.x, x.top.y, x.bottom.y}, weights.x, weights.y);
    mma_bf16(sums[tile], {x.top.z, x.bottom.z, x.top.w, x.bottom.w}, weights.z, weights.w);
  }

  __device__ void store(const GroupedArgs& args, int first_token, int strip) const {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = first_token + 8 * half + lane / 4;
      const auto pair = [&](int tile) { return pack_bf16(sums[tile][2 * half], sums[tile][2 * half + 1]); };
      Bf16* to = args.out + int64_t{token} * args.out_stride + strip * kStripOutputs + lane % 4 * 8;
      if (token < args.tokens) *reinterpret_cast<uint4*>(to) = {pair(0), pair(1), pair(2), pair(3)};
    }
  }

  float sums[kStripTiles][4] = {};
};

__device__ uint4 load_eight(const Bf16* from) { return *reinterpret_cast<const uint4*>(from); }

// Starts to fetch the block's strips, and returns the barrier at which they arrive.
__device__ uint32_t request_strips(const GroupedArgs& args, int strips, uint4* to) {
  __shared__ uint64_t arrived;
  const uint32_t barrier = shared_address(&arrived);
  if (threadIdx.x < kFillingLanes) {
    const int count = strips * kStripOutputs * args.inputs;
    if (threadIdx.x == 0) barrier_init(barrier, 1);
    fence_async_proxy();
    begin_fill(barrier, 2 * count);
    fill_bytes(shared_address(to), args.weights + int64_t{blockIdx.x} * count, 2 * count, barrier);
    end_fill(barrier);
  }
  __syncthreads();
  return barrier;
}

__device__ const Bf16* block_inputs(const GroupedArgs& args, int strips) {
  return args.in + blockIdx.x * strips * kStripOutputs / args.group_outputs * args.group_stride;
}

__global__ void __launch_bounds__(32 * kGroupGemvStrips) block_diagonal_gemv(const __grid_constant__ GroupedArgs args) {
  extern __shared__ __align__(128) uint4 shared[];
  allow_next_kernel();
  const uint32_t barrier = request_strips(args, kGroupGemvStrips, shared);
  const int lane = threadIdx.x % 32;
  const int steps = args.inputs / kGroupStepColumns;
  const int row_stride = args.inputs + kGroupRowPadding;
  auto* rows = reinterpret_cast<Bf16*>(shared + kGroupGemvStrips * steps * kStepUnits);
  const Bf16* from = block_inputs(args, kGroupGemvStrips) + 8 * threadIdx.x;
  // Lanes past the last token read it again; their sums are dropped.
  const Bf16* top = rows + min(lane / 4, args.tokens - 1) * row_stride + lane % 4 * 8;
  const Bf16* bottom = rows + min(lane / 4 + 8, args.tokens - 1) * row_stride + lane % 4 * 8;
  const uint4* weights = shared + threadIdx.x / 32 * steps * kStepUnits + lane;
  wait_for_previous_kernel(args.stamp);
  static_assert(8 * 32 * kGroupGemvStrips >= kMaxGroupInputs);
#pragma unroll 1
  for (int token = 0; token < args.tokens && 8 * threadIdx.x < args.inputs; ++token) {
    async_copy(shared_address(rows + token * row_stride + 8 * threadIdx.x), from + token * args.in_stride);
  }
  commit_async_copies();
  barrier_wait(barrier, 0);
  wait_for_async_copies();
  __syncthreads();
  StripSums strip;
#pragma unroll 4
  for (int step = 0; step < steps; ++step) {
    const StepInputs x{load_eight(top + step * kGroupStepColumns), load_eight(bottom + step * kGroupStepColumns)};
#pragma unroll
    for (int tile = 0; tile < kStripTiles; ++tile) strip.add(tile, x, weights[step * kStepUnits + 32 * tile]);
  }
  strip.store(args, 0, blockIdx.x * kGroupGemvStrips + threadIdx.x / 32);
}

constexpr int kWarpTiles = kGroupWarpTokens / kTileTokens;
constexpr int kChunkSteps = 2;

// What a warp fetches of its tokens at a time, straight into registers.
struct Chunk {
  __device__ void load(const GroupedArgs& args, const Bf16* in, int first_token, int first_step) {
    const int lane = threadIdx.x % 32;
    const auto row = [&](int token) {
      return in + int64_t{min(first_token + token + lane / 4, args.tokens - 1)} * args.in_stride +
             first_step * kGroupStepColumns + lane % 4 * 8;
    };
#pragma unroll
    for (int t = 0; t < kWarpTiles; ++t) {
#pragma unroll
      for (int step = 0; step < kChunkSteps; ++step) {
        inputs[step][t] = {load_eight(row(t * kTileTokens) + step * kGroupStepColumns),
                           load_eight(row(t * kTileTokens + 8) + step * kGroupStepColumns)};
      }
    }
  }

  template <int kStrips>
  __device__ void multiply(const uint4* weights, int strip_units, StripSums (&strips)[kWarpTiles][kStrips]) const {
#pragma unroll
    for (int step = 0; step < kChunkSteps; ++step) {
#pragma unroll
      for (int i = 0; i < kStrips * kStripTiles; ++i) {
        const uint4 unit = weights[i / kStripTiles * strip_units + step * kStepUnits + 32 * (i % kStripTiles)];
#pragma unroll
        for (int t = 0; t < kWarpTiles; ++t) strips[t][i / kStripTiles].add(i % kStripTiles, inputs[step][t], unit);
      }
    }
  }

  StepInputs inputs[kChunkSteps][kWarpTiles];
};

template <int kStrips>
__global__ void __launch_bounds__(32 * kGroupWarps, 1) block_diagonal_gemm(const __grid_constant__ GroupedArgs args) {
  extern __shared__ __align__(128) uint4 shared[];
  const uint32_t barrier = request_strips(args, kStrips, shared);
  const int steps = args.inputs / kGroupStepColumns;
  const int token_stride = gridDim.y * kGroupWarps * kGroupWarpTokens;
  const Bf16* in = block_inputs(args, kStrips);
  int token = (threadIdx.x / 32 * gridDim.y + blockIdx.y) * kGroupWarpTokens;
  wait_then_allow_next(args.stamp);
  Chunk next;
  next.load(args, in, token, 0);
  barrier_wait(barrier, 0);
  for (; token < args.tokens; token += token_stride) {
    StripSums strips[kWarpTiles][kStrips];
#pragma unroll 1
    for (int step = 0; step < steps; step += kChunkSteps) {
      const Chunk chunk = next;
      const bool is_last = step + kChunkSteps == steps;
      next.load(args, in, is_last ? token + token_stride : token, is_last ? 0 : step + kChunkSteps);
      chunk.multiply(shared + step * kStepUnits + threadIdx.x % 32, steps * kStepUnits, strips);
    }
#pragma unroll
    for (int i = 0; i < kWarpTiles * kStrips; ++i) {
      strips[i / kStrips][i % kStrips].store(args, token + i / kStrips * kTileTokens,
                                             blockIdx.x * kStrips + i % kStrips);
    }
  }
}

}  // namespace

Kernel<GroupedArgs> block_diagonal_gemv_kernel() { return block_diagonal_gemv; }
Kernel<GroupedArgs> block_diagonal_gemm_kernel(int strips) {
  return strips == 4 ? block_diagonal_gemm<4> : block_diagonal_gemm<2>;
}

}  // namespace lockstep::cuda
