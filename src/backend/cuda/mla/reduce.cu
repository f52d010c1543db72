// Merges the partial rows of MLA tiles whose KV splits ran in separate blocks, first split to last. A thread takes two
// columns of one row. A warp computes the merge factors of 32 splits at once, with a prefix maximum of their bases.
#include "backend/cuda/attention/softmax.cuh"
#include "backend/cuda/mla/values.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kThreads = kLatentSize / 2 / kMlaReduceBlocks;

// The largest of `earlier` and the values of the lanes before this one.
__device__ float largest_before_lane(float value, float earlier) {
  float largest = __shfl_up_sync(kFullWarp, value, 1);
  if (threadIdx.x % 32 == 0) largest = earlier;
#pragma unroll
  for (int reach = 1; reach < 32; reach *= 2) largest = fmaxf(largest, __shfl_up_sync(kFullWarp, largest, reach));
  return largest;
}

__global__ void __launch_bounds__(kThreads) mla_reduce(const __grid_constant__ LatentArgs args) {
  allow_next_kernel();
  const LatentItem item = args.items[blockIdx.x];
  const int row = blockIdx.y / kMlaReduceBlocks;
  if (row >= item.rows) return;
  const int lane = threadIdx.x % 32;
  const int pair = blockIdx.y % kMlaReduceBlocks * kThreads + threadIdx.x;
  const TileRow at(args, item, row);
  auto* out = reinterpret_cast<uint32_t*>(args.out[at.step_row] + at.head * kLatentSize) + pair / 16 * 16 +
              pair % 4 * 4 + pair / 4 % 4;
  const auto* partial =
      reinterpret_cast<float2*>(args.partials + (item.first_partial_row + row) * kPartialLatentFloats);
  const int stride = item.rows * kPartialLatentFloats / 2;
  wait_for_previous_kernel(args.stamp);

  float reference = kNoScore;
  float weight = 0;
  float2 total = {};
#pragma unroll 1
  for (int left = item.parts; left > 0; left -= 32, partial += 32 * stride) {
    // KV splits beyond the last are empty, and merging them changes nothing.
    const float2 scalars = lane < left ? __ldcg(partial + lane * stride + kLatentSize / 2) : float2{kNoScore, 0};
    float2 splits[32];
#pragma unroll
    for (int i = 0; i < 32; ++i) splits[i] = i < left ? __ldcg(partial + i * stride + pair) : float2{};
    reference = largest_before_lane(scalars.x, reference);
    const SplitMerge own(reference, scalars.x);
    reference = __shfl_sync(kFullWarp, reference, 31);
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      if (i % 8 == 2 && i >= left) break;
      SplitMerge merge = own;
      merge.total_factor = __shfl_sync(kFullWarp, own.total_factor, i);
      merge.split_factor = __shfl_sync(kFullWarp, own.split_factor, i);
      total = {merge(total.x, splits[i].x), merge(total.y, splits[i].y)};
      weight = merge(weight, __shfl_sync(kFullWarp, scalars.y, i));
    }
  }
  *out = finish_latents(total.x, total.y, fast_reciprocal(weight));
}

}  // namespace

KernelShape<LatentArgs> mla_reduce_kernel() { return {mla_reduce, kThreads}; }

}  // namespace lockstep::cuda
