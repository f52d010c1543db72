#include "backend/cuda/runtime/arithmetic.cuh"
#include "backend/cuda/runtime/row_transfer_arguments.h"

namespace lockstep::cuda {
namespace {

__global__ void ready_scales(const __grid_constant__ ReadyScalesArgs args) {
  wait_for_previous_kernel(args.stamp);
  const float scale = token_scale(args.scales, blockIdx.x, threadIdx.x);
  if (threadIdx.x == 0) args.ready[blockIdx.x] = scale;
}

}  // namespace

Kernel<ReadyScalesArgs> ready_scales_kernel() { return ready_scales; }

}  // namespace lockstep::cuda
