// The read of gated streams: SiLU of the low-rank rows, their GEMM to a gate for every column of every stream, and the
// gated mean. The gates never leave the registers. A warp holds the weights of 16 columns of one stream, which it loads
// while the kernel before still runs, and takes tiles of 16 tokens as the A operand. A gate is one run of k16 steps,
// and the streams are added first to last.
#include "backend/cuda/gemm/block_diagonal/arguments.h"
#include "backend/cuda/runtime/arithmetic.cuh"
#include "backend/cuda/streams/arguments.h"

namespace lockstep::cuda {
namespace {

constexpr int kMostThreads = 2 * kBlendHalfThreads;
constexpr int kHalfTiles = kStripTiles / 2;
constexpr int kUsualSteps = 10;

template <int kSteps>
struct BlendShared {
  static constexpr int kRowUnits = 4 * kSteps;  // of 16 bytes
  // The padding keeps two tokens in different banks.
  using LowRows = uint4[kBlendTokens][kRowUnits + 4];

  LowRows low[2];                    // tiles of tokens take them in turn
  float4 terms[2][kStreams][2][32];  // [half][stream][upper or lower eight tokens][lane]
};

__device__ uint32_t activated(uint32_t pair) {
  return pack_bf16(silu(low_bf16(pair) * (1.0F / kStreams)), silu(high_bf16(pair) * (1.0F / kStreams)));
}

// Calls visit(token, unit) for the thread's share of a tile's low-rank rows. Rows beyond the last token keep whatever
// they held, which reaches no result.
template <int kSteps, class Visit>
__device__ void for_own_units(const BlendArgs& args, int first, Visit visit) {
  constexpr uint32_t kRowUnits = BlendShared<kSteps>::kRowUnits;
  const int units = min(args.tokens - first, kBlendTokens) * static_cast<int>(kRowUnits);
#pragma unroll 1
  for (int index = threadIdx.x; index < units; index += blockDim.x) {
    if (8 * (index % kRowUnits) < args.rank) visit(index / kRowUnits, index % kRowUnits);
  }
}

template <int kSteps>
__device__ void request_low(const BlendArgs& args, int first, typename BlendShared<kSteps>::LowRows& rows) {
  for_own_units<kSteps>(args, first, [&](int token, int unit) {
    async_copy(shared_address(&rows[token][unit]), args.low + int64_t{first + token} * args.low_stride + 8 * unit);
  });
  commit_async_copies();
}

// With the usual rank a thread has 128 registers, so that two blocks of decode fit beside a fused GEMV.
template <int kSteps>
__global__ void __launch_bounds__(kMostThreads, kSteps <= kUsualSteps ? 2 : 1)
    blend(const __grid_constant__ BlendArgs args) {
  __shared__ BlendShared<kSteps> shared;
  const int lane = threadIdx.x % 32;
  const int stream = threadIdx.x / 32 % kStreams;
  const int own_half = threadIdx.x / kBlendHalfThreads;
  const int half = blockIdx.x * (blockDim.x / kBlendHalfThreads) + own_half;
  const int column = half / 2 * kStripOutputs + lane % 4 * 8 + half % 2 * 4;
  const int steps = args.rank / kGroupStepColumns;
  const int64_t strip = stream * (args.width / kStripOutputs) + half / 2;
  const auto* packed =
      reinterpret_cast<const uint4*>(args.weights) + (strip * steps * kStripTiles + half % 2 * kHalfTiles) * 32 + lane;
  uint4 weights[kSteps][kHalfTiles];
#pragma unroll
  for (int i = 0; i < kSteps * kHalfTiles; ++i) {
    const int step = i / kHalfTiles;
    weights[step][i % kHalfTiles] =
        step < steps ? __ldcs(packed + (step * kStripTiles + i % kHalfTiles) * 32) : uint4{};
  }
  wait_then_allow_next(args.stamp);

  int first = blockIdx.y * kBlendTokens;
  request_low<kSteps>(args, first, shared.low[0]);
  for (int turn = 0; first < args.tokens; first += gridDim.y * kBlendTokens, turn ^= 1) {
    uint2 normed[2];
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const int64_t token = min(first + 8 * lower + lane / 4, args.tokens - 1);
      normed[lower] = *reinterpret_cast<const uint2*>(args.normed + (token * kStreams + stream) * args.width + column);
    }
    auto& low = shared.low[turn];
    request_low<kSteps>(args, first + gridDim.y * kBlendTokens, shared.low[turn ^ 1]);
    wait_for_async_copies<1>();
    for_own_units<kSteps>(args, first, [&](int token, int index) {
      const uint4 unit = low[token][index];
      low[token][index] = {activated(unit.x), activated(unit.y), activated(unit.z), activated(unit.w)};
    });
    __syncthreads();
    float gates[kHalfTiles][4] = {};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (step >= steps) break;
      const uint4 upper = low[lane / 4][4 * step + lane % 4];
      const uint4 lower = low[8 + lane / 4][4 * step + lane % 4];
#pragma unroll
      for (int tile = 0; tile < kHalfTiles; ++tile) {
        mma_bf16(gates[tile], {upper.x, lower.x, upper.y, lower.y}, weights[step][tile].x, weights[step][tile].y);
        mma_bf16(gates[tile], {upper.z, lower.z, upper.w, lower.w}, weights[step][tile].z, weights[step][tile].w);
      }
    }
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const float4 gate = {sigmoid(gates[0][2 * lower]), sigmoid(gates[0][2 * lower + 1]), sigmoid(gates[1][2 * lower]),
                           sigmoid(gates[1][2 * lower + 1])};
      shared.terms[own_half][stream][lower][lane] = gate * widen(normed[lower]);
    }
    __syncthreads();
    // The warps of the first two streams each finish eight tokens.
    const int token = first + 8 * stream + lane / 4;
    if (stream >= 2 || token >= args.tokens) continue;
    const auto& terms = shared.terms[own_half];
    const float4 mean =
        (terms[0][stream][lane] + terms[1][stream][lane] + terms[2][stream][lane] + terms[3][stream][lane]) *
        (1.0F / kStreams);
    const int64_t at = int64_t{token} * args.width + column;
    store_four(args.input + at, mean);
    if (args.blended != nullptr) *reinterpret_cast<float4*>(args.blended + at) = mean;
    if (column == 0) args.input_scales[token] = 1;
  }
}

}  // namespace

Kernel<BlendArgs> blend_kernel(int rank) {
  return rank <= kUsualSteps * kGroupStepColumns ? blend<kUsualSteps> : blend<kMaxGroupInputs / kGroupStepColumns>;
}

}  // namespace lockstep::cuda
