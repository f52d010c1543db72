// Plain reads of memory: the copy that brings a step's descriptor from the host, and the benchmark of bandwidth.

#include "backend/cuda/runtime/arguments.h"
#include "backend/cuda/runtime/ptx.cuh"

namespace lockstep::cuda {
namespace {

__global__ void copy(const __grid_constant__ CopyArgs args) {
  wait_for_previous_kernel(args.stamp);
  const auto* from = static_cast<const uint4*>(args.from);
  const int64_t first = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  const int64_t stride = int64_t{gridDim.x} * blockDim.x;
  for (int64_t i = first; i < args.units; i += stride) static_cast<uint4*>(args.to)[i] = __ldcv(from + i);
}

__global__ void read_memory(const __grid_constant__ ReadArgs args) {
  const uint4* from =
      static_cast<const uint4*>(args.from) + int64_t{blockIdx.x} * kReadUnits * blockDim.x + threadIdx.x;
  uint32_t seen = 0;
#pragma unroll
  for (int i = 0; i < kReadUnits; ++i) {
    const uint4 unit = __ldcs(from + i * blockDim.x);
    seen ^= unit.x ^ unit.y ^ unit.z ^ unit.w;
  }
  if (seen == 1) *args.sink = seen;
}

}  // namespace

Kernel<CopyArgs> copy_kernel() { return copy; }
Kernel<ReadArgs> read_kernel() { return read_memory; }

}  // namespace lockstep::cuda
