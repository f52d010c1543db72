// RMSNorm, and the kernels that copy normalised rows. A block takes one row.
//
// `normalize` first adds a sublayer's output to the residual, then writes x * weight and 1 / rms apart (see
// TokenScales). Squares are added pairwise in groups of 16 columns and then by inverse_rms_of_groups, whatever the
// block's size, and the fused GEMV and MoE decode keep that order too. `join` and `keep_hidden` scale their own rows.
#include "backend/cuda/gemm/epilogue.cuh"
#include "backend/cuda/residual/arguments.h"

namespace lockstep::cuda {
namespace {

// The weighted outputs of a token's experts, best first, then of the shared one.
__device__ float4 mix_four(const ExpertOutputs& experts, int token, int width, int column) {
  const ExpertChoice* choices = experts.choices + token * (experts.active + 1);
  float4 sum = {};
  const auto add = [&](float weight, const Bf16* rows, int64_t row) {
    const float4 x = load_four(rows + row * width + column);
    sum = {fmaf(weight, x.x, sum.x), fmaf(weight, x.y, sum.y), fmaf(weight, x.z, sum.z), fmaf(weight, x.w, sum.w)};
  };
#pragma unroll 8
  for (int rank = 0; rank < experts.active; ++rank) add(choices[rank].weight, experts.sorted, choices[rank].row);
  if (experts.shared != nullptr) add(choices[experts.active].weight, experts.shared, token);
  return sum;
}

__global__ void mix(const __grid_constant__ MixArgs args) {
  wait_then_allow_next(args.stamp);
  float* row = args.branch + int64_t{blockIdx.x} * args.width;
  for (int column = 4 * threadIdx.x; column < args.width; column += 4 * blockDim.x) {
    *reinterpret_cast<float4*>(row + column) = mix_four(args.experts, blockIdx.x, args.width, column);
  }
}

__global__ void __launch_bounds__(1024) normalize(const __grid_constant__ NormalizeArgs args) {
  extern __shared__ float group_sums[];
  wait_then_allow_next(args.stamp);
  const int64_t row = int64_t{blockIdx.x} * args.width;
  // Whole warps go round together, for the shuffles.
  for (int column = 4 * threadIdx.x; column < round_up(args.width, 128); column += 4 * blockDim.x) {
    const bool live = column < args.width;
    float4 x = {};
    if (live) {
      x = load_four(args.residual + row + column);
      const float4 weight = load_four(args.weight + column);
      if (args.partials.sums != nullptr || args.update != nullptr) {
        x = x + (args.update != nullptr ? load_four(args.update + row + column)
                                        : widen(narrow(reduce_four(args.partials, blockIdx.x, column))));
        *reinterpret_cast<float4*>(args.residual + row + column) = x;
      } else if (args.experts.choices != nullptr) {
        x = x + mix_four(args.experts, blockIdx.x, args.width, column);
        *reinterpret_cast<float4*>(args.residual + row + column) = x;
      }
      store_four(args.normalized + row + column, x * weight);
    }
    const float squares = warp_sum<1, 2>(sum_of_squares(x));
    if (live && column % kNormGroup == 0) group_sums[column / kNormGroup] = squares;
  }
  __syncthreads();
  if (threadIdx.x >= 32) return;
  const float scale = inverse_rms_of_groups(group_sums, args.width / kNormGroup, args.epsilon, threadIdx.x);
  if (threadIdx.x == 0) args.scales[blockIdx.x] = scale;
}

// The inverse RMS of the row that `four(column)` gives. Called by a whole block of kRowNormThreads.
template <class Four>
__device__ float block_inverse_rms(int width, float epsilon, Four four) {
  __shared__ float warp_sums[32];
  float sum = 0;
  for (int column = 4 * threadIdx.x; column < width; column += 4 * blockDim.x) sum += sum_of_squares(four(column));
  sum = warp_sum(sum);
  __syncthreads();
  if (threadIdx.x % 32 == 0) warp_sums[threadIdx.x / 32] = sum;
  __syncthreads();
  return inverse_rms(warp_sum(threadIdx.x % 32 < blockDim.x / 32 ? warp_sums[threadIdx.x % 32] : 0), width, epsilon);
}

// Returns the function that gives the normalised row.
template <class Four>
__device__ auto normalized(int width, NormArgs norm, Four four) {
  const float scale = block_inverse_rms(width, norm.epsilon, four);
  return [=](int column) { return four(column) * scale * load_four(norm.weight + column); };
}

__global__ void join(const __grid_constant__ JoinArgs args) {
  wait_then_allow_next(args.stamp);
  const float* embedded = args.embedded + int64_t{blockIdx.x} * args.width;
  const float* source = args.source + int64_t{args.source_rows[blockIdx.x]} * args.width;
  const auto first =
      normalized(args.width, args.embedding_norm, [=](int column) { return load_four(embedded + column); });
  const auto hidden = normalized(args.width, args.source_norm, [=](int column) { return load_four(source + column); });
  const auto second = normalized(args.width, args.hidden_norm, hidden);
  Bf16* out = args.out + int64_t{blockIdx.x} * 2 * args.width;
  for (int column = 4 * threadIdx.x; column < args.width; column += 4 * blockDim.x) {
    store_four(out + column, first(column));
    store_four(out + args.width + column, second(column));
  }
}

__global__ void keep_hidden(const __grid_constant__ HiddenArgs args) {
  const float* row = args.residual + int64_t{args.rows[blockIdx.x]} * args.width;
  auto* out = reinterpret_cast<float4*>(args.out + int64_t{blockIdx.x} * args.width);
  wait_then_allow_next(args.stamp);
  const auto hidden = normalized(args.width, args.norm, [=](int column) { return load_four(row + column); });
  for (int column = 4 * threadIdx.x; column < args.width; column += 4 * blockDim.x) out[column / 4] = hidden(column);
}

__global__ void widen_rows(const __grid_constant__ WidenArgs args) {
  const float scale = token_scale(args.token_scales, blockIdx.x, threadIdx.x % 32);
  const int64_t row = int64_t{blockIdx.x} * args.stride;
  for (int i = threadIdx.x; i < args.stride; i += blockDim.x) args.out[row + i] = widen(args.rows[row + i]) * scale;
}

}  // namespace

Kernel<MixArgs> mix_kernel() { return mix; }
Kernel<NormalizeArgs> normalize_kernel() { return normalize; }
Kernel<JoinArgs> join_kernel() { return join; }
Kernel<HiddenArgs> keep_hidden_kernel() { return keep_hidden; }
Kernel<WidenArgs> widen_kernel() { return widen_rows; }

}  // namespace lockstep::cuda
