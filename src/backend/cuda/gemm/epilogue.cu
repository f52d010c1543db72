// Epilogues that need a launch of their own. gate_pair applies SwiGLU or GeGLU to a gate and an up that ran as separate
// GEMMs, a block for each token. split_k_reduce adds a GEMM's split-K planes first to last, four outputs to a thread.

#include "backend/cuda/gemm/epilogue.cuh"

namespace lockstep::cuda {
namespace {

__global__ void gate_pair(const __grid_constant__ GatePairArgs args) {
  wait_then_allow_next(args.stamp);
  const int64_t row = int64_t{blockIdx.x} * args.stride;
  for (int column = 4 * threadIdx.x; column < args.stride; column += 4 * blockDim.x) {
    const float4 gate = load_four(args.gate + row + column);
    const float4 up = load_four(args.up + row + column);
    store_four(args.gate + row + column, {apply_gate(gate.x, up.x, args.curve), apply_gate(gate.y, up.y, args.curve),
                                          apply_gate(gate.z, up.z, args.curve), apply_gate(gate.w, up.w, args.curve)});
  }
}

__global__ void split_k_reduce(const __grid_constant__ ReduceArgs args) {
  wait_then_allow_next(args.stamp);
  const int column = 4 * (blockIdx.y * blockDim.x + threadIdx.x);
  if (column >= args.outputs) return;
  const float4 four = reduce_four(args.partials, blockIdx.x, column);
  const float values[4] = {four.x, four.y, four.z, four.w};
  const int64_t first = int64_t{blockIdx.x} * args.out_stride + column;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (column + i >= args.outputs) break;
    if (args.epilogue == Epilogue::kFloat) {
      static_cast<float*>(args.out)[first + i] = values[i];
    } else {
      static_cast<Bf16*>(args.out)[first + i] = round_to_bf16(values[i]);
    }
  }
}

}  // namespace

Kernel<ReduceArgs> split_k_reduce_kernel() { return split_k_reduce; }
Kernel<GatePairArgs> gate_pair_kernel() { return gate_pair; }

}  // namespace lockstep::cuda
