// Gathers the columns of a GEMM's inputs through shared memory, eight for each thread at a time. Nothing is summed.
#include "backend/cuda/gemm/reorder_arguments.h"
#include "backend/cuda/runtime/ptx.cuh"

namespace lockstep::cuda {
namespace {

__global__ void reorder(const __grid_constant__ ReorderArgs args) {
  extern __shared__ uint4 row[];
  const int units = args.columns / 8;
  const auto* order = reinterpret_cast<const uint4*>(args.order);
  // The GEMM may request its weights while the kernel before this one ends.
  allow_next_kernel();
  uint4 places = threadIdx.x < units ? order[threadIdx.x] : uint4{};
  wait_for_previous_kernel(args.stamp);
  const auto* from = reinterpret_cast<const uint4*>(args.rows + int64_t{blockIdx.x} * args.stride);
  for (int unit = threadIdx.x; unit < units; unit += blockDim.x) row[unit] = __ldcg(from + unit);
  __syncthreads();
  const auto* values = reinterpret_cast<const uint16_t*>(row);
  const auto pair = [&](uint32_t two) { return values[two & 0xffff] | uint32_t{values[two >> 16]} << 16; };
  auto* to = reinterpret_cast<uint4*>(args.out + int64_t{blockIdx.x} * args.columns);
  for (int unit = threadIdx.x; unit < units; unit += blockDim.x) {
    if (unit >= blockDim.x) places = order[unit];
    to[unit] = {pair(places.x), pair(places.y), pair(places.z), pair(places.w)};
  }
}

}  // namespace

Kernel<ReorderArgs> reorder_kernel() { return reorder; }

}  // namespace lockstep::cuda
