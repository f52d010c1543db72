// Gates two GEMMs that ran apart. A block works on one row.
#include "backend/cuda/gemm/arguments.h"
#include "backend/cuda/runtime/arithmetic.cuh"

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

}  // namespace

Kernel<GatePairArgs> gate_pair_kernel() { return gate_pair; }

}  // namespace lockstep::cuda
