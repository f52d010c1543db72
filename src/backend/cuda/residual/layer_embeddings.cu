// Gates a layer's own embeddings. Lane l takes columns l, l + 32 and so on of a token's part. Their squares are added
// in that order, then pairwise across the warp.
#include "backend/cuda/residual/layer_embeddings.h"
#include "backend/cuda/runtime/arithmetic.cuh"

namespace lockstep::cuda {
namespace {

__global__ void __launch_bounds__(32 * kGateEmbeddingsWarps)
    gate_embeddings(const __grid_constant__ GateEmbeddingsArgs args) {
  // The loads of so many columns for each lane are in flight together.
  constexpr int kLoads = 8;
  const int64_t token = blockIdx.x * kGateEmbeddingsWarps + threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
  const Bf16* context = args.context + token * args.context_stride;
  const float* embedded = args.embedded + token * args.embedded_stride;
  Bf16* gate = args.gate + token * args.gate_stride;
  if (32 * lane < args.width) prefetch_line(args.norm.weight + 32 * lane);
  wait_then_allow_next(args.stamp);
  if (token >= args.tokens) return;
  if (32 * lane < args.width) {
    prefetch_line(embedded + 32 * lane);
    prefetch_line(gate + 32 * lane);
  }
  float squares = 0;
#pragma unroll kLoads
  for (int column = lane; column < args.width; column += 32) squares += widen(context[column]) * widen(context[column]);
  const float scale = inverse_rms(warp_sum(squares), args.width, args.norm.epsilon);
  for (int first = lane; first < args.width; first += 32 * kLoads) {
    float results[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int column = min(first + 32 * i, args.width - 1);
      const float input = widen(context[column]) * scale * args.norm.weight[column] + args.factor * embedded[column];
      results[i] = apply_gate(widen(gate[column]), input, args.curve);
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if (first + 32 * i < args.width) gate[first + 32 * i] = round_to_bf16(results[i]);
    }
  }
}

}  // namespace

Kernel<GateEmbeddingsArgs> gate_embeddings_kernel() { return gate_embeddings; }

}  // namespace lockstep::cuda
