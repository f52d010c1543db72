// Folds the segments of tiles that several blocks shared. A thread takes two columns of one row, and a warp works out
// the factors of 32 segments at once.
#include "backend/cuda/attention/softmax.cuh"
#include "backend/cuda/mla/values.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kThreads = kLatentSize / 2 / kLatentFoldBlocks;

// The largest of `earlier` and the values of the lanes before this one.
__device__ float largest_before_lane(float value, float earlier) {
  float largest = __shfl_up_sync(kFullWarp, value, 1);
  if (threadIdx.x % 32 == 0) largest = earlier;
#pragma unroll
  for (int reach = 1; reach < 32; reach *= 2) largest = fmaxf(largest, __shfl_up_sync(kFullWarp, largest, reach));
  return largest;
}

__global__ void __launch_bounds__(kThreads) latent_fold(const __grid_constant__ LatentArgs args) {
  allow_next_kernel();
  const LatentItem item = args.items[blockIdx.x];
  const int row = blockIdx.y / kLatentFoldBlocks;
  if (row >= item.rows) return;
  const int lane = threadIdx.x % 32;
  const int pair = blockIdx.y % kLatentFoldBlocks * kThreads + threadIdx.x;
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
    // Segments beyond the last are empty, and folding them changes nothing.
    const float2 scalars = lane < left ? __ldcg(partial + lane * stride + kLatentSize / 2) : float2{kNoScore, 0};
    float2 segments[32];
#pragma unroll
    for (int i = 0; i < 32; ++i) segments[i] = i < left ? __ldcg(partial + i * stride + pair) : float2{};
    reference = largest_before_lane(scalars.x, reference);
    const SegmentFold own(reference, scalars.x);
    reference = __shfl_sync(kFullWarp, reference, 31);
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      if (i % 8 == 2 && i >= left) break;
      SegmentFold fold = own;
      fold.total_factor = __shfl_sync(kFullWarp, own.total_factor, i);
      fold.segment_factor = __shfl_sync(kFullWarp, own.segment_factor, i);
      total = {fold(total.x, segments[i].x), fold(total.y, segments[i].y)};
      weight = fold(weight, __shfl_sync(kFullWarp, scalars.y, i));
    }
  }
  *out = finish_latents(total.x, total.y, fast_reciprocal(weight));
}

}  // namespace

KernelShape<LatentArgs> latent_fold_kernel() { return {latent_fold, kThreads}; }

}  // namespace lockstep::cuda
